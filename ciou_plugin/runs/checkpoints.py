"""The `last_checkpoint` file of a work folder, from which both hosts resume."""

from __future__ import annotations

from pathlib import Path

from ciou_plugin.files import write_text

POINTER = "last_checkpoint"


def mark_last(work_dir: Path, checkpoint: Path) -> None:
    """Call this only once `checkpoint` is whole."""
    write_text(work_dir / POINTER, str(checkpoint.resolve()))


def find_last(work_dir: Path) -> Path | None:
    if not (work_dir / POINTER).exists():
        return None
    named = work_dir / (work_dir / POINTER).read_text(encoding="utf-8").strip()
    beside = work_dir / named.name  # where it is if the folder was moved or copied
    return beside if beside.exists() else named
