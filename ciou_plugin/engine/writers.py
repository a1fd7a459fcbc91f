"""The files of `detect`. Each is written frame by frame, so that memory stays flat, and appears once it is whole."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.data.records import Detections
from ciou_plugin.engine.frames import Frame
from ciou_plugin.engine.scoring import category_ids
from ciou_plugin.files import replacing, write_text
from ciou_plugin.hosts.predictor import size_of
from ciou_plugin.reporting.tables import OURS, STOCK, one_line

TITLES = {"stock": STOCK, "ours": OURS, "detections": "Detections"}  # of the passes over an image
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # to a spreadsheet
Writer = Callable[[Frame, Detections], object]


def _rows(found: Detections) -> Iterator[tuple[list[float], float, int]]:
    return zip(found.boxes.tolist(), found.scores.tolist(), found.labels.tolist(), strict=True)


def as_json(frame: Frame, picture: str | None, passes: Mapping[str, Detections], classes: Sequence[str]) -> Any:
    about = {"image": frame.file, "picture": picture} | ({} if frame.number is None else {"frame": frame.number})
    return about | {
        name: [{"class": classes[label], "score": score, "box": box} for box, score, label in _rows(found)]
        for name, found in passes.items()
    }


@contextmanager
def coco_results(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    ids = category_ids(classes)
    with replacing(path) as draft, draft.open("wb") as file:

        def write(frame: Frame, found: Detections) -> None:
            about = {"image_id": frame.image_id, "file_name": frame.file}
            about |= {} if frame.number is None else {"frame": frame.number}
            for at, ((x1, y1, x2, y2), score, label) in enumerate(_rows(found)):
                row = {"category_id": ids[label], "class": classes[label], "bbox": [x1, y1, x2 - x1, y2 - y1]}
                row["score"] = score
                if found.rles is not None:
                    row["segmentation"] = found.rles[at]
                file.write(b",\n" * (file.tell() > 1) + json.dumps(about | row).encode())

        file.write(b"[")
        yield write
        file.write(b"]\n")


@contextmanager
def _table(path: Path, header: Iterable[str]) -> Iterator[Callable[[Frame, Iterable[Any]], object]]:
    """Text is quoted, and gets a leading apostrophe where a spreadsheet would run it as a formula."""

    def cells(*values: Any) -> Iterator[Any]:
        return (f"'{each}" if isinstance(each, str) and each.startswith(FORMULA_STARTS) else each for each in values)

    with replacing(path) as draft, draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        table = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        table.writerow(cells("file", "frame", *header))
        yield lambda frame, values: table.writerow(cells(frame.file, frame.number, *values))


@contextmanager
def csv_results(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    def write(frame: Frame, found: Detections) -> None:
        for box, score, label in _rows(found):
            add(frame, [classes[label], round(score, 6), *(round(edge, 2) for edge in box)])

    with _table(path, ["class", "score", "x1", "y1", "x2", "y2"]) as add:
        yield write


@contextmanager
def class_counts(path: Path, classes: Sequence[str]) -> Iterator[Writer]:
    with _table(path, classes) as add:
        yield lambda frame, found: add(frame, np.bincount(found.labels, minlength=len(classes)).tolist())


@contextmanager
def yolo_labels(folder: Path, classes: Sequence[str]) -> Iterator[Writer]:
    """A text file of boxes for each frame, which is empty where nothing was found, and classes.txt."""

    def write(frame: Frame, found: Detections) -> None:
        low, high = (found.boxes.reshape(-1, 2, 2) / size_of(frame.pixels)).clip(0, 1).transpose(1, 0, 2)
        rows = np.column_stack([found.labels, (low + high) / 2, high - low])[(high > low).all(axis=1)]
        number = "" if frame.number is None else f"_{frame.number:06}"
        (path := folder / f"{frame.name}{number}.txt").parent.mkdir(parents=True, exist_ok=True)
        np.savetxt(path, rows, "%d %.6f %.6f %.6f %.6f")

    write_text(folder / "classes.txt", "".join(f"{one_line(name)}\n" for name in classes))
    yield write


@contextmanager
def pictures(folder: Path, classes: Sequence[str] | None) -> Iterator[Callable[[Frame, Any], Path]]:
    """A JPEG file for each image and an MP4 file for each video, with captions unless `classes` is None.

    Several passes are drawn side by side.
    """
    from ciou_plugin.reporting import drawing

    def write(frame: Frame, passes: Mapping[str, Detections]) -> Path:
        panels = {
            f"{TITLES.get(name)}: {len(each.scores)} found": drawing.draw(frame.pixels, each, classes)
            for name, each in passes.items()
        }
        picture = drawing.side_by_side(panels) if len(panels) > 1 else panels.popitem()[1]
        path = folder / f"{frame.name}.{'jpg' if frame.number is None else 'mp4'}"
        if frame.number is None:
            with replacing(path) as draft:
                picture.save(draft, "JPEG", quality=92, subsampling=0)
            return path
        if path not in copies:
            open_copy.close()  # the last video is finished
            copies.clear()
            copies[path] = open_copy.enter_context(_video(path, frame.rate, picture.size))
        copies[path](picture)
        return path

    copies: dict[Path, Any] = {}
    with ExitStack() as open_copy:
        yield write


@contextmanager
def _video(path: Path, rate: Fraction | None, size: tuple[int, int]) -> Iterator[Any]:
    """Yields a function that adds a picture to an MP4 file that browsers play."""
    import av

    with replacing(path) as draft, av.open(str(draft.absolute()), "w", "mp4") as container:
        stream: Any = container.add_stream("h264", rate, {"preset": "veryfast"})
        stream.width, stream.height = (side + side % 2 for side in size)  # H.264 needs even sides
        yield lambda picture: container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
