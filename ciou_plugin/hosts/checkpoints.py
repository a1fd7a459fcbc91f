"""What both hosts' checkpoints share: the `last_checkpoint` file of a work folder, and classes that have no names."""

from __future__ import annotations

from collections.abc import Sequence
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


def path_or_address(weights: str) -> Path | str:
    return weights if "://" in weights else Path(weights).expanduser().absolute()


def classes_of_unnamed(own: Sequence[str], count: int | None, given: Sequence[str]) -> Sequence[str]:
    """For a checkpoint with no class names, from the config's `own` names and class `count`, and the data's names.

    A COCO model keeps COCO's order, also on data that list some of its classes in another.
    """
    if len(own) == count and set(given) <= set(own):
        return own
    return given or [str(label) for label in range(count or 0)]
