"""Run a command in one of the project's environments, which is built on first use.

    python tools/run.py [--env default|onedl|detectron2|core|lowest] COMMAND...

It needs only Python. The environments are described in tools/environments/ and built in .envs/. One that was
interrupted, or whose description has changed, is repaired on the next run. Each CUDA build has a folder of its
own, so machines that share the checkout, such as a login node and a GPU node, never disturb each other.
An environment with no code for this machine's GPU runs on the CPU, and first names those that have it.
"""

from __future__ import annotations

import argparse
import ctypes
import fcntl
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SPECS = ROOT / "tools" / "environments"
ENVS = ROOT / ".envs"
INSTALLER = ["py-rattler==0.30.0", "pyyaml==6.*"]

# Each environment's CUDA builds, best first, and the compute capabilities that they are compiled for (86 is 8.6).
# Code also runs on later GPUs of the same major version, so only the first of each is listed. The figures are
# TORCH_CUDA_ARCH_LIST in conda-forge's recipes and, for core, torch.cuda.get_arch_list() of PyPI's wheel.
TORCH_2_1 = {"12.0": [50, 60, 70, 80, 90], "11.8": [35, 50, 60, 70, 80]}
# Detectron2 has no build for CUDA 13. After 9.0, the driver compiles its few operators from their PTX.
TORCH_2_10 = {"12.9": [50, 60, 70, 80, 90, 100, 120]}
CUDA_BUILDS = {
    "default": TORCH_2_1,
    "onedl": TORCH_2_10,
    "detectron2": TORCH_2_10,
    "core": {"13.0": [75, 80, 90, 100, 120]},
    "lowest": TORCH_2_1,
}
HOSTS = {"default": "both hosts", "onedl": "MMDetection", "detectron2": "Detectron2", "core": "no host"}


def say(message: str) -> None:
    print(f"[run.py] {message}", file=sys.stderr, flush=True)


def driver_cuda() -> str:
    """The newest CUDA version that the NVIDIA driver runs, such as "12.4". Empty if there is no driver."""
    if (given := os.environ.get("CONDA_OVERRIDE_CUDA")) is not None:
        if not re.fullmatch(r"(\d+\.\d+)?", given):
            sys.exit(f"[run.py] CONDA_OVERRIDE_CUDA is {given!r}: set it to a version such as 12.4, or to nothing.")
        return given
    version = ctypes.c_int(0)
    with suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}" if version.value else ""


def compute_capabilities() -> list[int]:
    """Those of the GPUs that CUDA_VISIBLE_DEVICES leaves, each once, such as [86, 120]."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int(0) for _ in range(4))
    if library.cuInit(0) != 0:  # no GPU is visible
        return []
    library.cuDeviceGetCount(ctypes.byref(count))
    found = set()
    for index in range(count.value):
        library.cuDeviceGet(ctypes.byref(device), index)
        library.cuDeviceGetAttribute(ctypes.byref(major), 75, device)  # COMPUTE_CAPABILITY_MAJOR in cuda.h
        library.cuDeviceGetAttribute(ctypes.byref(minor), 76, device)  # COMPUTE_CAPABILITY_MINOR
        found.add(10 * major.value + minor.value)
    return sorted(found)


def cuda_build(name: str, driver: str, gpus: list[int]) -> str:
    """The CUDA version of the environment's best build for this driver and all of these GPUs, or nothing."""
    for cuda, compiled in CUDA_BUILDS[name].items():
        driver_runs_it = int(float(cuda)) <= int(float(driver))  # whatever their minor versions
        if driver_runs_it and all(any(gpu // 10 * 10 <= code <= gpu for code in compiled) for gpu in gpus):
            return cuda
    return ""


def alternatives(name: str, driver: str, gpus: list[int]) -> str:
    """What to do when the environment `name` cannot use the GPUs."""
    if others := [other for other in HOSTS if other != name and cuda_build(other, driver, gpus)]:
        advice = "For the GPU, use " + " or ".join(f"--env {other} ({HOSTS[other]})" for other in others)
    elif others := [
        other for other in HOSTS if cuda_build(other, "99.0", gpus) and not cuda_build(other, driver, gpus)
    ]:
        advice = "For the GPU, update the driver and use " + " or ".join(f"--env {other}" for other in others)
    else:
        advice = "No other environment has code for it, so install the plugin beside a torch that has"
    return advice + (", or choose one kind of GPU with CUDA_VISIBLE_DEVICES." if len(gpus) > 1 else ".")


def stamp_for(prefix: Path, source: Path) -> Path:
    """The file that marks `prefix` as built from `source`. Builds hold absolute paths, so the checkout's counts too."""
    return prefix / f"{source.name}-{hashlib.sha256(source.read_bytes() + os.fsencode(ROOT)).hexdigest()[:16]}.stamp"


def isolated(prefix: Path) -> dict[str, str]:
    """The process environment in which `prefix` comes first and no other Python's packages are seen."""
    dropped = ("PYTHONHOME", "VIRTUAL_ENV", "PYTHONDONTWRITEBYTECODE")  # packages are compiled as they are imported
    variables = {name: value for name, value in os.environ.items() if name not in dropped}
    path = os.pathsep.join([str(prefix / "bin"), os.environ.get("PATH", os.defpath)])
    return {**variables, "PATH": path, "CONDA_PREFIX": str(prefix), "PYTHONNOUSERSITE": "1"}


def call(command: list[str | Path], env: dict[str, str] | None = None) -> None:
    subprocess.run(command, env=env, stdout=sys.stderr, check=True)  # standard output belongs to the user's command


def remove_stamps(prefix: Path, pattern: str) -> None:
    for stamp in prefix.glob(f"{pattern}.stamp"):
        stamp.unlink()


def install_conda_packages(spec: Path, prefix: Path, cuda: str, advice: str, stamp: Path) -> None:
    """Start from nothing, as packages are cached between builds. The stamp receives the rest of the specification."""
    say(f"Building the '{prefix.name}' environment in {prefix}. This happens once, and takes a few minutes at most.")
    remove_stamps(prefix, "*")  # first, in case the removal of the rest is interrupted
    installer = Path(f"{prefix}.installer")
    for folder in (prefix, installer):
        if folder.exists():
            shutil.rmtree(folder)
    call([sys.executable, "-m", "venv", installer])
    call([installer / "bin" / "python", "-m", "pip", "install", "--quiet", *INSTALLER])
    call([installer / "bin" / "python", SPECS / "install.py", spec, prefix, installer / "rest.json", cuda, advice])
    (installer / "rest.json").replace(stamp)
    shutil.rmtree(installer)


def install_checkout(prefix: Path, packages: list[str], alone: list[str], stamp: Path) -> None:
    say("Installing this checkout and its Python packages.")
    remove_stamps(prefix, "pyproject*")
    pip: list[str | Path] = [prefix / "bin" / "python", "-m", "pip", "install", "--root-user-action=ignore"]
    unfinished = prefix / "pip.unfinished"
    unfinished.touch()
    call([*pip, "--no-compile", *packages, "--editable", f"{ROOT}[dev]"], isolated(prefix))
    if alone:
        call([*pip, "--no-compile", "--no-deps", *alone], isolated(prefix))
    unfinished.replace(stamp)


def build(name: str, cuda: str, advice: str) -> dict[str, str]:
    """The process environment of a whole and current build. Each step writes its stamp last."""
    spec, prefix = SPECS / f"{name}.yml", ENVS / (f"{name}-cuda{cuda}" if cuda else name)
    conda_stamp, pip_stamp = stamp_for(prefix, spec), stamp_for(prefix, ROOT / "pyproject.toml")
    ENVS.mkdir(exist_ok=True)
    with Path(f"{prefix}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second run waits for the first one's build
        damaged = (prefix / "pip.unfinished").exists() or not (prefix / "bin" / "python").exists()
        if damaged or not conda_stamp.exists():  # pip cannot tell a half-written package from a whole one
            install_conda_packages(spec, prefix, cuda, advice, conda_stamp)
        rest = json.loads(conda_stamp.read_text())
        if not pip_stamp.exists():
            install_checkout(prefix, rest["pip"], rest.get("alone", []), pip_stamp)
    if notice := rest.get("notice"):
        say(f"{notice} {advice}")
    return {**isolated(prefix), **rest["variables"]}


def ready(name: str) -> dict[str, str]:
    """The process environment of the build that suits this machine."""
    if not (driver := driver_cuda()):
        return build(name, "", "")
    gpus = compute_capabilities()
    advice = alternatives(name, driver, gpus)
    if cuda := cuda_build(name, driver, gpus):
        return build(name, cuda, advice)
    kinds = "".join(f"compute capability {gpu / 10}, " for gpu in gpus)
    say(f"'{name}' has no build for this GPU ({kinds}driver for CUDA {driver}), so it runs on the CPU. {advice}")
    return {**build(name, "", ""), "CUDA_VISIBLE_DEVICES": ""}  # PyPI's torch would still try the GPU


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="default", choices=list(CUDA_BUILDS))
    parser.add_argument("command", nargs=argparse.REMAINDER, help="for example: ciou demo")
    args = parser.parse_args()
    if not args.command:
        parser.error("name a command, for example: ciou demo")
    try:
        variables = ready(args.env)
    except subprocess.CalledProcessError:
        sys.exit("[run.py] The build failed for the reason above. Check the network and the disk, then run this again.")
    except KeyboardInterrupt:
        sys.exit("[run.py] Interrupted. The next run builds the environment again.")
    try:
        os.execvpe(args.command[0], args.command, variables)
    except (FileNotFoundError, PermissionError):
        sys.exit(f"[run.py] '{args.command[0]}' is not a command here. For a script, put 'python' before it.")


if __name__ == "__main__":
    main()
