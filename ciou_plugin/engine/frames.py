"""From the files and folders that a user names to the frames that a detector sees."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.depth import find_range, note_range
from ciou_plugin.data.formats.coco import Id, canonical
from ciou_plugin.data.formats.folders import IMAGE_SUFFIXES
from ciou_plugin.data.pixels import read_image
from ciou_plugin.data.records import Image, PixelRange
from ciou_plugin.engine.folders import WORK_DIRS
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.config import PathLike

VIDEO_SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")
Skip = Callable[[UserError], None]  # is told of each file that cannot be read


class Frame(NamedTuple):
    """An image file, or one frame of a video."""

    file: str
    number: int | None  # in its video, from 0
    image_id: Id  # as in COCO and Ultralytics, the file's stem, or its path if any two share a stem
    name: str  # of its file's picture and labels within their folders, with no suffix
    pixels: Image | np.ndarray
    rate: Fraction | None = None  # its video's frames a second, where that is stated


def is_video(file: str) -> bool:
    return file.lower().endswith(VIDEO_SUFFIXES)


def _refuse(error: UserError) -> None:
    raise error


def find_files(paths: PathLike | Iterable[PathLike], skip: Skip = _refuse) -> list[str]:
    """Each file, and the images and videos in and below each folder, but for hidden ones and our own work folders."""
    files, visited, path = list[str](), set[Path](), None

    def unlisted(error: OSError) -> None:
        skip(UserError(f"{error.filename} cannot be listed ({error.strerror}): check its permissions."))

    for each in [paths] if isinstance(paths, str | os.PathLike) else paths:
        path = Path(each).expanduser()
        if not os.path.lexists(path):  # a broken link is skipped later, as a file that cannot be read
            raise UserError(f"{path} does not exist: name images, videos, or folders of them.")
        if not path.is_dir():
            files.append(str(path))
            continue
        for folder, inner, names in os.walk(path, onerror=unlisted, followlinks=True):
            if (real := Path(folder).resolve()) in visited:  # links can lead in a circle
                inner.clear()
                continue
            visited.add(real)
            inner[:] = sorted(name for name in inner if name[0] != "." and name != WORK_DIRS.name)
            for name in sorted(names):
                if name[0] != "." and name.lower().endswith(IMAGE_SUFFIXES + VIDEO_SUFFIXES):
                    files.append(str(Path(folder, name)))
    if not files:
        raise UserError(f"{path or 'An empty list'} holds no image or video: name such files, or their folder.")
    return list({os.path.abspath(file): file for file in files}.values())  # noqa: PTH100  (links stay apart)


def read_frames(files: Sequence[str], skip: Skip = _refuse, pixel_range: PixelRange | None = None) -> Iterator[Frame]:
    """A video gives the frames that come before any damage. Deep images share one range, unless one is given."""

    @cache
    def shared_range() -> PixelRange | None:
        deep = []
        for file in files:
            with suppress(UserError):
                if not is_video(file) and (image := read_image(Path(file))).extremes:
                    deep.append(image)
        shared = pixel_range or find_range(image.extremes for image in deep)
        note_range(deep, shared)
        return shared

    stems_differ = len({canonical(Path(file).stem) for file in files}) == len(files)
    root = os.path.commonpath({os.path.dirname(os.path.abspath(file)) for file in files})  # noqa: PTH100, PTH120
    uses = Counter(str(Path(os.path.relpath(file, root)).with_suffix("")) for file in files if not stems_differ)
    uses["classes"] = 2  # classes.jpg keeps its suffix too, as classes.txt is taken among YOLO labels
    for file in files:
        path, inner = Path(file), os.path.relpath(file, root)
        image_id = canonical(path.stem) if stems_differ else file
        name = inner if uses[bare := str(Path(inner).with_suffix(""))] > 1 else bare  # a.jpg may lie beside a.png
        try:
            if is_video(file):
                for number, (pixels, rate) in enumerate(_read_video(path)):
                    yield Frame(file, number, f"{image_id}_{number:06}", name, pixels, rate)
            else:
                image = read_image(path)
                yield Frame(file, None, image_id, name, image._replace(pixel_range=image.extremes and shared_range()))
        except UserError as error:
            skip(error)


def _read_video(path: Path) -> Iterator[tuple[np.ndarray, Fraction | None]]:
    """Each frame as upright RGB pixels, with the frame rate. Raises UserError on reaching any damage."""
    try:
        import av
    except ImportError:
        raise UserError(f"{path} is a video, and reading one needs PyAV: run `pip install av`.") from None
    # Before version 19, PyAV fails on a tag that is not UTF-8 unless it is told to ignore that.
    lenient: dict[str, Any] = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
    try:
        with av.open(str(path.absolute()), **lenient) as container:
            if not container.streams.video:
                raise UserError(f"{path} holds no video: name a file that does.")
            stream: Any = container.streams.video[0]
            mean, reached = stream.average_rate or stream.guessed_rate, 0
            rate = Fraction(mean.numerator, mean.denominator).limit_denominator(1001) if mean else None
            for packet in stream.container.demux():
                end = (packet.pts or packet.dts or 0) + (packet.duration or 0)
                reached = max(reached, end * packet.time_base)
                for frame in packet.decode() if packet.stream is stream else ():
                    upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                    yield np.ascontiguousarray(upright), rate
            # Some formats end without an error where a copy broke off. AVI states its length in frames.
            stated = max((container.duration or 0) / 1e6, float(stream.frames * stream.time_base))
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read as a video ({error.strerror}): replace it with a whole file.") from None
    if reached < stated - 1:
        raise UserError(f"{path} ends after {float(reached):.0f} of its {stated:.0f} seconds: copy it again.")
