"""Install the conda packages of an environment file. tools/run.py calls this in a venv that holds py-rattler.

    install.py SPEC PREFIX REST CUDA ADVICE

REST receives, as JSON, what the file asks for beyond conda packages: its two lists for pip, and its `variables`.
CUDA is the version that torch must be built for, or empty for the CPU. If a package has no such build, the CPU's
are installed: REST then holds a `notice`, which is printed with ADVICE before anything is downloaded.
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
    """The packages for that CUDA version if all have a build. Otherwise the CPU's, and a sentence that says why."""

    def machine(version: str) -> list[Any]:
        return rattler.VirtualPackage.detect(rattler.VirtualPackageOverrides(cuda=rattler.Override.string(version)))

    async def on_gpu(*wanted: str) -> Packages | None:
        torch = f"pytorch * cuda{cuda.replace('.', '')}*"
        try:
            return await rattler.solve(channels, [*wanted, torch], virtual_packages=machine(cuda))
        except SolverError:
            return None

    names, notice = [each.partition("=")[0] for each in packages], ""
    if cuda and "pytorch" in names:
        if records := await on_gpu(*packages):
            return records, ""
        count = names.index("pytorch") + 1  # then add the packages one by one, until one of them rules it out
        while await on_gpu(*packages[:count]):
            count += 1
        notice = f"This environment runs on the CPU, as {packages[count - 1]} has no build for CUDA {cuda}."
    return await rattler.solve(channels, packages, virtual_packages=machine("")), notice


async def install(records: Packages, prefix: Path) -> None:
    megabytes = sum(record.size or 0 for record in records) // 10**6
    print(f"{len(records)} packages, {megabytes} MB to download unless cached", flush=True)
    await rattler.install(records, prefix, show_progress=True)


def main(spec_file: str, prefix: str, rest_file: str, cuda: str, advice: str) -> None:
    spec = yaml.safe_load(Path(spec_file).read_bytes())
    conda = [entry for entry in spec["dependencies"] if isinstance(entry, str)]
    pip = [name for entry in spec["dependencies"] if isinstance(entry, dict) for name in entry["pip"]]
    records, notice = asyncio.run(solve(spec["channels"], conda, cuda))
    if notice:
        print(notice, advice, flush=True)
    asyncio.run(install(records, Path(prefix)))
    rest = {"pip": pip, "alone": spec.get("pip-without-dependencies", []), "variables": spec.get("variables", {})}
    Path(rest_file).write_text(json.dumps({**rest, "notice": notice}))


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # rattler's worker threads can crash an interpreter that shuts down around them
