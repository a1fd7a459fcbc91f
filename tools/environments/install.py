"""Install the conda packages of an environment file. tools/run.py calls this in a venv that holds py-rattler.

    install.py SPEC PREFIX REST [CUDA]

REST receives, as JSON, what the file asks for beyond conda packages: its two lists for pip, and its `variables`.
It also holds a `notice` if the driver, whose newest CUDA version is CUDA, gets a CPU build of torch.
"""

import asyncio
import json
import os
import sys
from pathlib import Path
from typing import Any

import rattler
import yaml  # type: ignore[import-untyped]
from rattler.exceptions import SolverError

Packages = list[Any]  # rattler's records


async def solve(channels: list[str], packages: list[str], cuda: str) -> tuple[Packages, str]:
    """The CUDA build of torch if the driver can have it. Otherwise the CPU's, with a sentence that says why."""
    overrides = rattler.VirtualPackageOverrides(cuda=rattler.Override.string(cuda))
    machine = rattler.VirtualPackage.detect(overrides)

    async def on_gpu(*wanted: str) -> Packages | None:
        try:
            return await rattler.solve(channels, [*wanted, "pytorch * *cuda*"], virtual_packages=machine)
        except SolverError:
            return None

    names, notice = [each.partition("=")[0] for each in packages], ""
    if cuda and "pytorch" in names:
        if records := await on_gpu(*packages):
            return records, ""
        count = names.index("pytorch") + 1  # then add the packages one by one, until one of them rules it out
        while await on_gpu(*packages[:count]):
            count += 1
        blocking = packages[count - 1]
        notice = (
            f"This environment runs on the CPU only, as {blocking} has no build that goes with a CUDA torch on this "
            f"driver (CUDA {cuda}). Use another driver or --env, or install into your own environment."
        )
    return await rattler.solve(channels, packages, virtual_packages=machine), notice


async def install(records: Packages, prefix: Path) -> None:
    megabytes = sum(record.size or 0 for record in records) // 10**6
    print(f"{len(records)} packages, {megabytes} MB to download unless cached", flush=True)
    await rattler.install(records, prefix, show_progress=True)


def main(spec_file: str, prefix: str, rest_file: str, cuda: str = "") -> None:
    spec = yaml.safe_load(Path(spec_file).read_bytes())
    conda = [entry for entry in spec["dependencies"] if isinstance(entry, str)]
    pip = [name for entry in spec["dependencies"] if isinstance(entry, dict) for name in entry["pip"]]
    records, notice = asyncio.run(solve(spec["channels"], conda, cuda))
    asyncio.run(install(records, Path(prefix)))
    rest = {"pip": pip, "alone": spec.get("pip-without-dependencies", []), "variables": spec.get("variables", {})}
    Path(rest_file).write_text(json.dumps({**rest, "notice": notice}))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # rattler's worker threads can crash an interpreter that shuts down around them
