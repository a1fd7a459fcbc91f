"""Install the conda packages of an environment file. tools/run.py calls this in a venv that holds py-rattler.

    install.py SPEC PREFIX REST

REST receives, as JSON, what the file asks for beyond conda packages: its two lists for pip, and its `variables`.
"""

import asyncio
import json
import os
import sys
from pathlib import Path

import rattler
import yaml  # type: ignore[import-untyped]


async def install(channels: list[str], packages: list[str], prefix: Path) -> None:
    records = await rattler.solve(channels, packages, virtual_packages=rattler.VirtualPackage.detect())
    megabytes = sum(record.size or 0 for record in records) // 10**6
    print(f"{len(records)} packages, {megabytes} MB to download unless cached", flush=True)
    await rattler.install(records, prefix, show_progress=True)


def main(spec_file: Path, prefix: Path, rest_file: Path) -> None:
    spec = yaml.safe_load(spec_file.read_bytes())
    conda = [entry for entry in spec["dependencies"] if isinstance(entry, str)]
    pip = [name for entry in spec["dependencies"] if isinstance(entry, dict) for name in entry["pip"]]
    asyncio.run(install(spec["channels"], conda, prefix))
    alone = spec.get("pip-without-dependencies", [])
    rest_file.write_text(json.dumps({"pip": pip, "alone": alone, "variables": spec.get("variables", {})}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
    os._exit(0)  # rattler's worker threads can crash an interpreter that shuts down around them
