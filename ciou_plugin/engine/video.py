"""Reading and writing video, with PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.errors import UserError
from ciou_plugin.files import replacing

SUFFIXES = (".avi", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".webm", ".wmv")


def is_video(file: str) -> bool:
    return file.lower().endswith(SUFFIXES)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's first video stream."""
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
            yield container.streams.video[0]
    except av.FFmpegError as error:
        raise UserError(f"{path} cannot be read as a video ({error.strerror}): replace it with a whole file.") from None


def read_frames(path: Path) -> Iterator[np.ndarray]:
    """Each frame as upright RGB pixels. Raises UserError on reaching any damage."""
    with _opened(path) as stream:
        reached = 0
        for packet in stream.container.demux():
            reached = max(reached, ((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
            for frame in packet.decode() if packet.stream is stream else ():
                yield np.ascontiguousarray(np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90)))
        # Some formats end without an error where a copy broke off. AVI states its length in frames.
        stated = max((stream.container.duration or 0) / 1e6, float(stream.frames * stream.time_base))
        if reached < stated - 1:
            raise UserError(f"{path} ends after {float(reached):.0f} of its {stated:.0f} seconds: copy it again.")


@contextmanager
def writing_copy(source: Path, path: Path, size: tuple[int, int]) -> Iterator[Any]:
    """Yields a function that adds a picture to an MP4 file with the frame rate of `source`. Browsers play it."""
    import av

    with _opened(source) as original:
        stated = original.average_rate or original.guessed_rate
    rate = Fraction(stated.numerator, stated.denominator).limit_denominator(1001) if stated else None
    with replacing(path) as draft, av.open(str(draft.absolute()), "w", "mp4") as container:
        stream: Any = container.add_stream("h264", rate, {"preset": "veryfast"})
        stream.width, stream.height = (side + side % 2 for side in size)  # H.264 needs even sides
        yield lambda picture: container.mux(stream.encode(av.VideoFrame.from_image(picture)))
        container.mux(stream.encode())
