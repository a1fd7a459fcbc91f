"""Exported files in other runtimes. Each function opens a file, and gives a function from its input to its outputs."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from filelock import FileLock

from ciou_plugin.hosts.export.predictor import open_session

Run = Callable[[np.ndarray], Sequence[np.ndarray]]
WEB_PACKAGE = "onnxruntime-web@1.31"
WEB_FOLDER = Path.home() / ".cache" / "ciou-plugin-tools" / WEB_PACKAGE


@contextmanager
def in_onnxruntime(path: Path, half: bool = False) -> Iterator[Run]:
    import onnx
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = onnx.load(path)
    model = convert_float_to_float16(model, keep_io_types=True) if half else model
    session = open_session(model.SerializeToString())
    yield lambda images: session.run(None, {session.get_inputs()[0].name: images})


@contextmanager
def in_opencv(path: Path) -> Iterator[Run]:
    import cv2

    net = cv2.dnn.readNetFromONNX(str(path))

    def run(images: np.ndarray) -> Sequence[np.ndarray]:
        net.setInput(images)
        return net.forward(["boxes", "scores", "labels"])

    yield run


@contextmanager
def in_openvino(path: Path) -> Iterator[Run]:
    import openvino

    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    yield lambda images: model(images).to_tuple()


@contextmanager
def in_node(path: Path, bundle: str) -> Iterator[Run]:
    """npm installs onnxruntime-web on first use."""
    WEB_FOLDER.mkdir(parents=True, exist_ok=True)
    with FileLock(WEB_FOLDER / "lock"):
        if not (WEB_FOLDER / "installed").exists():
            install = "npm", "install", "--prefix", WEB_FOLDER, "--no-package-lock", "--ignore-scripts", WEB_PACKAGE
            subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
            (WEB_FOLDER / "installed").touch()
    command = "node", Path(__file__).with_name("web.mjs"), WEB_FOLDER, bundle, path
    with (
        tempfile.TemporaryDirectory() as scratch,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as node,
    ):

        def run(images: np.ndarray) -> Sequence[np.ndarray]:
            assert node.stdin and node.stdout
            images.tofile(file := str(Path(scratch, "input")))
            print(
                json.dumps({"file": file, "dtype": images.dtype.name, "shape": images.shape}),
                file=node.stdin,
                flush=True,
            )
            return [np.array(data, dtype).reshape(shape) for dtype, shape, data in json.loads(node.stdout.readline())]

        yield run


RUNTIMES: dict[str, Callable[[Path], AbstractContextManager[Run]]] = {
    "onnxruntime": in_onnxruntime,
    "float16": partial(in_onnxruntime, half=True),
    "opencv": in_opencv,
    "openvino": in_openvino,
    "wasm": partial(in_node, bundle="wasm"),
    "webgpu": partial(in_node, bundle="webgpu"),
}
