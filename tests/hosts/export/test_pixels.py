"""In ONNX Runtime, the resizing gives the very pixels of OpenCV and Pillow."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from ciou_plugin.engine.export_graph import BY_TRACING, OPSET
from ciou_plugin.engine.onnx_detector import open_session
from ciou_plugin.hosts.export.pixels import resize_like_opencv, resize_like_pillow

pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("ignore")
SIZES = st.tuples(st.integers(1, 150), st.integers(1, 150))


def in_runtime(resize):
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = resize
    example = torch.zeros(3, 7, 9, dtype=torch.uint8), torch.tensor([5, 11])
    names, axes = ["image", "size"], {"image": [1, 2]}
    torch.onnx.export(module, example, file, input_names=names, dynamic_axes=axes, opset_version=OPSET, **BY_TRACING)
    session = open_session(file.getvalue())
    return lambda image, size: session.run(None, {"image": image.transpose(2, 0, 1), "size": np.array(size)})[0]


def check(resize, library):
    ours = in_runtime(resize)

    @given(SIZES, SIZES)
    @example((480, 640), (312, 416))
    @example((64, 96), (32, 48))
    @example((900, 31), (20, 31))
    def same(old, new):
        image = np.random.default_rng(0).integers(0, 256, (*old, 3), np.uint8)
        errors = abs(ours(image, new).transpose(1, 2, 0) - library(image, new[::-1]))
        assert errors.max() <= 1
        assert errors.sum() <= 1 + 1e-4 * errors.size

    same()


def test_resizing_equals_opencv():
    check(lambda image, size: resize_like_opencv(image, size), pytest.importorskip("cv2").resize)


def test_resizing_equals_pillow():
    def across_then_down(image, size):
        """Pillow's order, which from version 13 it turns round for a tall image that shrinks."""
        narrow = PIL.Image.fromarray(image).resize((size[0], len(image)), PIL.Image.BILINEAR)
        return np.array(narrow.resize(size, PIL.Image.BILINEAR))

    check(resize_like_pillow, across_then_down)
