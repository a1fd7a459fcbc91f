"""Pictures of what one checkpoint finds with the stock NMS and with ours."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES
from ciou_plugin.data.images import read_image
from ciou_plugin.data.records import Detections
from ciou_plugin.engine import folders, jobs
from ciou_plugin.engine.folders import numbered
from ciou_plugin.engine.nms_choice import nms_pair
from ciou_plugin.errors import UserError
from ciou_plugin.files import replacing
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.ops.checks import check_fraction
from ciou_plugin.progress import track
from ciou_plugin.reporting import drawing
from ciou_plugin.reporting.tables import OURS, STOCK


class Drawn(NamedTuple):
    image: Path
    picture: Path
    stock: Detections
    ours: Detections


def _files(paths: Sequence[Path]) -> list[Path]:
    files = []
    for path in paths:
        if not path.is_dir():
            files.append(path)
        elif found := [each for each in path.glob("[!.]*") if each.suffix.lower() in IMAGE_SUFFIXES]:
            files += sorted(found)
        else:
            raise UserError(f"{path} holds no image: name image files, or the folder that they lie in.")
    return files


def detect(
    job: Job, checkpoint: Path, paths: Sequence[Path], work_dir: Path | None, min_score: float, captions: bool = True
) -> tuple[Sequence[str], list[Drawn]]:
    """Draw each image, or each in a folder. Returns the classes too, which the detections' labels index."""
    check_fraction("--score-thr", min_score)
    jobs.existing_checkpoint(checkpoint)
    folders.refuse_if_used(work_dir)
    files = _files(paths)
    images = [read_image(file) for file in files]
    stock, ours = (jobs.load_detector(each, checkpoint, None) for each in nms_pair(job))
    folder = folders.fresh(work_dir, jobs.WORK_DIRS / f"detect_{Path(job.config).stem}")

    drawn = []
    predictions = zip(files, images, stock.predict(images), ours.predict(images), strict=True)
    for file, image, *both in track(predictions, len(images), "Detecting"):
        shown = [found.select(found.scores >= min_score) for found in both]
        panels = {
            f"{name}: {len(found.scores)} found": drawing.draw(image, found, ours.classes, captions=captions)
            for name, found in zip((STOCK, OURS), shown, strict=True)
        }
        names = (folder / f"{stem}.jpg" for stem in numbered(Path(file.stem)))  # two folders may share a name
        picture = next(name for name in names if not name.exists())
        with replacing(picture) as draft:
            drawing.side_by_side(panels).save(draft, "JPEG", quality=92, subsampling=0)
        drawn.append(Drawn(file, picture, *shown))
    return ours.classes, drawn
