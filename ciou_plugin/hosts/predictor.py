"""Running a model on images: what both hosts' models and an ONNX file share."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from types import MappingProxyType
from typing import Any

import numpy as np

from ciou_plugin.data.records import Detections, Image, IouType
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.protocol import Candidates

Pixels = Image | np.ndarray  # a checked file, or H x W x 3 RGB bytes


class Predictor:
    """A model with its weights. It yields one item for each image, in order, and several threads may share it."""

    model: Any
    classes: tuple[str, ...]  # the names that its labels stand for
    iou_types: tuple[IouType, ...]
    metadata: Mapping[str, Any] = MappingProxyType({})  # of an ONNX file
    batch_size = 1
    readers = 1  # threads that read and resize the next images while the model runs

    def prepare(self, image: Pixels) -> Any:
        """The model's input for one image."""
        raise NotImplementedError

    def shape(self, prepared: Any) -> Any:
        """Only inputs of one shape share a batch: padding would make a result depend on the image's neighbours."""

    def run(self, batch: list[Any]) -> list[Detections]:
        raise NotImplementedError

    def run_to_nms(self, batch: list[Any]) -> list[Candidates]:
        raise UserError("An exported model has its NMS built in: tune the config and the checkpoint, and export again.")

    def predict(self, images: Iterable[Pixels]) -> Iterator[Detections]:
        for batch in self._batches(images):
            yield from self.run(batch)

    def candidates(self, images: Iterable[Pixels]) -> Iterator[Candidates]:
        """The boxes that enter the final NMS. Raises UserError where the detections do not follow from one."""
        for batch in self._batches(images):
            yield from self.run_to_nms(batch)

    def checked_input(self, image: Pixels) -> Any:
        name, width, height = image[:3] if isinstance(image, Image) else ("an array", *image.shape[1::-1])
        with as_user_error(
            f"The config's test pipeline fails on {name}, of {width} x {height} pixels",
            "fix the pipeline, or pad an image that is too thin to be resized",
        ):
            return self.prepare(image)

    def _batches(self, images: Iterable[Pixels]) -> Iterator[list[Any]]:
        for _, alike in itertools.groupby(self._inputs(iter(images)), key=self.shape):
            while batch := list(itertools.islice(alike, self.batch_size)):
                yield batch

    def _inputs(self, images: Iterator[Pixels]) -> Iterator[Any]:
        """Threads keep two batches ahead of the model. The first image waits for nothing, and needs no thread."""
        yield from map(self.checked_input, itertools.islice(images, 1))
        with ThreadPoolExecutor(self.readers) as pool:
            pending: deque[Future] = deque()
            for image in images:
                pending.append(pool.submit(self.checked_input, image))
                if len(pending) > max(2 * self.batch_size, self.readers):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
