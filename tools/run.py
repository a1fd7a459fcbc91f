"""Run a command in one of the project's environments, which is built on first use.

    python tools/run.py [--env default|onedl|core|lowest] COMMAND...

It needs only Python. The environments are described in tools/environments/ and built in .envs/. One that was
interrupted, or whose description has changed, is repaired on the next run. Each version of the NVIDIA driver gets a
build of its own, so machines that share the checkout, such as a login node and a GPU node, never disturb each other.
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


def install_conda_packages(spec: Path, prefix: Path, cuda: str, stamp: Path) -> None:
    """Start from nothing, as packages are cached between builds. The stamp receives the rest of the specification."""
    say(f"Building the '{prefix.name}' environment in {prefix}. This happens once, and takes a few minutes at most.")
    remove_stamps(prefix, "*")  # first, in case the removal of the rest is interrupted
    installer = Path(f"{prefix}.installer")
    for folder in (prefix, installer):
        if folder.exists():
            shutil.rmtree(folder)
    call([sys.executable, "-m", "venv", installer])
    call([installer / "bin" / "python", "-m", "pip", "install", "--quiet", *INSTALLER])
    call([installer / "bin" / "python", SPECS / "install.py", spec, prefix, installer / "rest.json", cuda])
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


def ready(name: str) -> dict[str, str]:
    """The process environment of a whole and current build. Each step writes its stamp last."""
    cuda = driver_cuda()
    spec, prefix = SPECS / f"{name}.yml", ENVS / (f"{name}-cuda{cuda}" if cuda else name)
    conda_stamp, pip_stamp = stamp_for(prefix, spec), stamp_for(prefix, ROOT / "pyproject.toml")
    ENVS.mkdir(exist_ok=True)
    with Path(f"{prefix}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # a second run waits for the first one's build
        damaged = (prefix / "pip.unfinished").exists() or not (prefix / "bin" / "python").exists()
        if damaged or not conda_stamp.exists():  # pip cannot tell a half-written package from a whole one
            install_conda_packages(spec, prefix, cuda, conda_stamp)
        rest = json.loads(conda_stamp.read_text())
        if not pip_stamp.exists():
            install_checkout(prefix, rest["pip"], rest.get("alone", []), pip_stamp)
    if notice := rest.get("notice"):
        say(notice)
    return {**isolated(prefix), **rest["variables"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--env", default="default", choices=sorted(spec.stem for spec in SPECS.glob("*.yml")))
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
