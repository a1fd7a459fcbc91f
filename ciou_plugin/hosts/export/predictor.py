"""An exported file as a `Predictor`. It needs ONNX Runtime, and neither torch nor a host."""

import importlib
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from ciou_plugin.data.masks import encode_masks
from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.predictor import Pixels, Predictor, size_of

FORMATS = (1, 2)  # for images of any size, and with fixed shapes
RESIZE = """<ir_version: 8, opset_import: ["" : 18]>
resize (uint8[1, height, width, 3] image, int64[4] shape) => (float[1, 3, ?, ?] resized) {{
    planes = Transpose <perm = [0, 3, 1, 2]> (image)
    values = Cast <to = 1> (planes)
    resized = Resize <mode = "linear", antialias = {antialias:d}, exclude_outside = {antialias:d}> (values, , , shape)
}}"""


def require(package: str) -> Any:
    """One of the optional ONNX packages."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        raise UserError(
            f'ONNX files need {error.name}, which is not installed: run `pip install "ciou-plugin[onnx]"`, '
            "or `conda install -c conda-forge onnx onnxruntime` if the host came from conda."
        ) from None


def open_session(model: Path | bytes, threads: int | None = None, save_folded: Path | None = None) -> Any:
    """On the CPU. Like torch, it takes as many threads as OMP_NUM_THREADS says, and otherwise one for each core."""
    runtime = require("onnxruntime")
    options, asked = runtime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(asked) if asked.isdecimal() else 0)
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, others need the cores
    if save_folded:  # at this level, ONNX Runtime works out the constants and keeps to standard operators
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(save_folded)
    # Before version 1.25, the fused SiLU makes each convolution around it reorder its data.
    slower = ["QuickGeluFusion"] * (tuple(map(int, runtime.__version__.split(".")[:2])) < (1, 25))
    return runtime.InferenceSession(model, options, ["CPUExecutionProvider"], disabled_optimizers=slower)


class Letterbox:
    """Fits images into an input of fixed size, and takes boxes back, as a file's metadata says."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.size, self.keep_ratio = np.array(metadata["input_size"]), metadata["resize"]["keep_ratio"]
        self.color, self.clips = np.float32(metadata["pad"]["color"]).reshape(3, 1, 1), metadata["clip"]
        graph = require("onnx.parser").parse_model(RESIZE.format(**metadata["resize"]))
        self._resize = open_session(graph.SerializeToString(), threads=1)

    def _inner_size(self, size: np.ndarray) -> np.ndarray:
        return (size * min(self.size / size) + 0.5).clip(1).astype(np.int64) if self.keep_ratio else self.size

    def fitted(self, pixels: np.ndarray) -> np.ndarray:
        """From H x W x 3 bytes to 3 x height x width floats."""
        width, height = self._inner_size(np.array(size_of(pixels)))
        [[resized]] = self._resize.run(None, {"image": pixels[None], "shape": np.array([1, 3, height, width])})
        canvas = np.empty((3, *self.size[::-1]), np.float32)
        canvas[:, :height, :width], canvas[:, height:], canvas[:, :, width:] = resized, self.color, self.color
        return canvas

    def detections(self, pixels: np.ndarray, boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray) -> Detections:
        size, kept = np.array(size_of(pixels)), scores > 0
        boxes = boxes * np.tile(size / self._inner_size(size), 2)
        if self.clips:
            boxes = boxes.clip(0, np.tile(size, 2))
            kept &= (boxes[:, 2:] > boxes[:, :2]).all(1)
        return Detections(boxes[kept].astype(np.float32), scores[kept].astype(np.float32), labels[kept])


class OnnxPredictor(Predictor):
    def __init__(self, model: Path | bytes) -> None:
        """`model` is a file that `ciou export` wrote, or its contents."""
        self._name = "The exported model" if isinstance(model, bytes) else model
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"{model} is not a file: give the path of a model that `ciou export` wrote.")
        with as_user_error(f"ONNX Runtime cannot load {self._name}", "copy it again, or export it anew"):
            self.model = open_session(model)
        about = {}
        for key, value in self.model.get_modelmeta().custom_metadata_map.items():
            with suppress(ValueError):  # other tools may have added values that are no JSON
                about[key] = json.loads(value)
        if "ciou_format" not in about or "classes" not in about:
            raise UserError(
                f"{self._name} was not written by `ciou export`, or has lost its metadata: export the checkpoint "
                "with `ciou export`, or score this model's own results file with `ciou eval`."
            )
        if about["ciou_format"] not in FORMATS:
            raise UserError(f"{self._name} was written by a newer ciou-plugin: upgrade this one.")
        self.metadata, self.classes = about, tuple(about["classes"])
        self._input = self.model.get_inputs()[0]
        self.pixel_range = tuple(about.get("pixel_range") or ()) or None
        self.iou_types = ("bbox", "segm") if len(self.model.get_outputs()) > 3 else ("bbox",)
        self._letterbox = Letterbox(about) if "pad" in about else None
        self.batch_size = self._input.shape[0] if self._letterbox else 1

    def prepare(self, image: Pixels) -> tuple[np.ndarray, np.ndarray]:
        """The image's pixels, and the file's input for it."""
        pixels = self.pixels(image)
        return pixels, self._letterbox.fitted(pixels) if self._letterbox else pixels

    def run(self, batch: list[tuple[np.ndarray, np.ndarray]]) -> list[Detections]:
        images, inputs = zip(*batch, strict=True)
        if self._letterbox:
            inputs += inputs[:1] * (self.batch_size - len(inputs))  # the last batch is filled up
            stacked = np.stack(inputs) if self.batch_size > 1 else inputs[0][None]  # which saves a copy
            dtype = np.float16 if "float16" in self._input.type else np.float32
            outputs = self.model.run(None, {"images": stacked.astype(dtype, copy=False)})
            return list(map(self._letterbox.detections, images, *outputs))
        (pixels,) = images
        with as_user_error(
            f"{self._name} fails on an image of {pixels.shape[1]} x {pixels.shape[0]}",
            "if its network takes only some sizes, export it with a test pipeline that gives one of those",
        ):
            boxes, scores, labels, *masks = self.model.run(None, {"image": pixels})
        return [Detections(boxes, scores, labels, encode_masks(masks[0]) if masks else None)]
