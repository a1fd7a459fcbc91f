"""An exported file as a `Predictor`. It needs ONNX Runtime, and neither torch nor a host."""

from __future__ import annotations

import importlib
import json
import os
from pathlib import Path
from typing import Any

import numpy as np
from hotcoco import mask as rle

from ciou_plugin.data.masks import as_text
from ciou_plugin.data.pixels import read_pixels
from ciou_plugin.data.records import Detections, Image
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.predictor import Pixels, Predictor

INPUT, OUTPUTS = "image", ("boxes", "scores", "labels", "masks")
FORMAT_KEY, FORMAT = "ciou_format", "1"


def require(package: str) -> Any:
    """One of the optional ONNX packages."""
    try:
        return importlib.import_module(package)
    except ModuleNotFoundError as error:
        if error.name != package:
            raise
        raise UserError(
            f'ONNX files need {package}, which is not installed: run `pip install "ciou-plugin[onnx]"`, '
            "or `conda install -c conda-forge onnx onnxruntime` if the host came from conda."
        ) from None


def open_session(model: Path | bytes, threads: int | None = None) -> Any:
    """On the CPU. Like torch, it takes as many threads as OMP_NUM_THREADS says, and otherwise one for each core."""
    runtime = require("onnxruntime")
    options, asked = runtime.SessionOptions(), os.environ.get("OMP_NUM_THREADS", "")
    options.intra_op_num_threads = threads or (int(asked) if asked.isdecimal() else 0)
    options.log_severity_level = 4  # errors are raised, and need not be printed too
    options.add_session_config_entry("session.force_spinning_stop", "1")  # between runs, others need the cores
    return runtime.InferenceSession(
        model if isinstance(model, bytes) else str(model), options, providers=["CPUExecutionProvider"]
    )


class OnnxPredictor(Predictor):
    def __init__(self, model: Path | bytes) -> None:
        """`model` is a file that `ciou export` wrote, or its contents."""
        self._name = "The exported model" if isinstance(model, bytes) else str(model)
        if isinstance(model, Path) and not model.is_file():
            raise UserError(f"{model} is not a file: give the path of a model that `ciou export` wrote.")
        with as_user_error(f"ONNX Runtime cannot load {self._name}", "copy it again, or export it anew"):
            self._session = open_session(model)
        about = self._session.get_modelmeta().custom_metadata_map
        if FORMAT_KEY not in about or "classes" not in about:
            raise UserError(
                f"{self._name} was not written by `ciou export`, or has lost its metadata: export the checkpoint "
                "with `ciou export`, or score this model's own results file with `ciou eval`."
            )
        if about[FORMAT_KEY] != FORMAT:
            raise UserError(f"{self._name} was written by a newer ciou-plugin: upgrade this one.")
        self.metadata = {key: json.loads(about[key]) for key in ("score_threshold", "max_detections") if key in about}
        self.classes = tuple(json.loads(about["classes"]))
        self._outputs = [name for name in OUTPUTS if name in {each.name for each in self._session.get_outputs()}]
        self.iou_types = ("bbox", "segm") if "masks" in self._outputs else ("bbox",)

    def prepare(self, image: Pixels) -> np.ndarray:
        return read_pixels(image.path) if isinstance(image, Image) else image

    def run(self, batch: list[np.ndarray]) -> list[Detections]:
        (pixels,) = batch
        try:
            boxes, scores, labels, *masks = self._session.run(self._outputs, {INPUT: pixels})
        except Exception as error:  # ONNX Runtime's errors have no other common base
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"{self._name} fails on an image of {pixels.shape[1]} x {pixels.shape[0]} ({cause}): if its network "
                "takes only some sizes, export it with a test pipeline that resizes and pads to one of those."
            ) from error
        codes = [as_text(rle.encode(np.asfortranarray(each.view(np.uint8)))) for each in masks[0]] if masks else None
        return [Detections(boxes, scores, labels, codes)]
