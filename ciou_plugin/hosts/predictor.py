"""Running a model on images: what both hosts' models and an ONNX file share."""

import tempfile
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ciou_plugin.data.records import Detections, Image, IouType, PixelRange
from ciou_plugin.errors import as_user_error

Pixels = Image | np.ndarray  # a checked file, or H x W x 3 RGB bytes


def size_of(image: Pixels) -> tuple[int, int]:
    return (image.width, image.height) if isinstance(image, Image) else (image.shape[1], image.shape[0])


class Candidates(NamedTuple):
    """One image's boxes as they enter the final NMS, and what the host does with those that come out."""

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    scale: tuple[float, float] = (1.0, 1.0)  # x and y are multiplied by these
    clip: bool = False  # then boxes are clipped to the image, and empty ones dropped


class Predictor:
    """A model with its weights. It yields one item for each image, in order, and several threads may share it."""

    model: Any
    classes: tuple[str, ...]  # the names that its labels stand for
    iou_types: tuple[IouType, ...]
    metadata: Mapping[str, Any] = {}  # of an ONNX file
    pixel_range: PixelRange | None = None  # of deep images. Where it has none, that of the images serves
    raw_pixels = False  # its config asks for each file's own values
    class_agnostic = False  # whether its NMS acts across classes
    batch_size = 1
    readers = 1  # threads that read and resize the next images while the model runs

    def prepare(self, image: Pixels) -> Any:
        """The model's input for one image."""
        raise NotImplementedError

    def shape(self, prepared: Any) -> Any:
        """The height and width that the network sees, or None where the metadata has them.

        Only inputs of one shape share a batch: padding would make a result depend on the image's neighbours.
        """

    def run(self, batch: list[Any]) -> list[Detections]:
        raise NotImplementedError

    def run_to_nms(self, batch: list[Any]) -> list[Candidates]:
        raise NotImplementedError

    def predict(self, images: Iterable[Pixels]) -> Iterator[Detections]:
        return chain.from_iterable(map(self.run, self._batches(images)))

    def candidates(self, images: Iterable[Pixels]) -> Iterator[Candidates]:
        """The boxes that enter our final NMS. Raises UserError where the detections do not follow from it."""
        return chain.from_iterable(map(self.run_to_nms, self._batches(images)))

    def pixels(self, image: Pixels) -> np.ndarray:
        """The RGB bytes that it sees in an image."""
        from ciou_plugin.data.pixels import read_pixels  # scoring a results file needs no Pillow

        return read_pixels(image.path, self.pixel_range or image.pixel_range) if isinstance(image, Image) else image

    def checked_input(self, image: Pixels) -> Any:
        """Any loader gets the same pixels: it is given a converted copy of a file that it might misread."""
        name, (width, height) = getattr(image, "path", "an array"), size_of(image)
        with as_user_error(
            f"The config's test pipeline fails on {name}, of {width} x {height} pixels",
            "fix the pipeline, or pad an image that is too thin to be resized",
        ):
            if not isinstance(image, Image) or image.storage.plain or self.raw_pixels:
                return self.prepare(image)
            from ciou_plugin.data.pixels import plain_bytes  # scoring a results file needs no Pillow

            with tempfile.TemporaryDirectory() as folder:
                copy = Path(folder, f"{image.path.stem}.png")
                copy.write_bytes(plain_bytes(image.path, self.pixel_range or image.pixel_range))
                return self.prepare(Image(copy, width, height))

    def _batches(self, images: Iterable[Pixels]) -> Iterator[list[Any]]:
        for _, alike in groupby(self._inputs(iter(images)), key=self.shape):
            while batch := list(islice(alike, self.batch_size)):
                yield batch

    def _inputs(self, images: Iterator[Pixels]) -> Iterator[Any]:
        """Threads keep two batches ahead of the model. The first image waits for nothing, and needs no thread."""
        yield from map(self.checked_input, islice(images, 1))
        with ThreadPoolExecutor(self.readers) as pool:
            submitted = (pool.submit(self.checked_input, image) for image in images)
            pending = deque(islice(submitted, max(2 * self.batch_size, self.readers)))
            while pending:
                pending.extend(islice(submitted, 1))
                yield pending.popleft().result()
