"""Both forms of file resize as OpenCV and Pillow do, to within a grey level."""

import io

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from ciou_plugin.hosts.export.images import Resize
from ciou_plugin.hosts.export.predictor import Letterbox, open_session
from ciou_plugin.hosts.export.tracing import BY_TRACING, OPSET

pytestmark = pytest.mark.filterwarnings("ignore")
WIDTH, HEIGHT, COLOR = 64, 48, [9, 99, 199]


def by_library(image, size, antialias):
    if antialias:
        return np.array(PIL.Image.fromarray(image).resize(size, PIL.Image.BILINEAR))
    return pytest.importorskip("cv2").resize(image, size)


def letterbox(keep_ratio=True, antialias=False, clip=False):
    resize = {"keep_ratio": keep_ratio, "antialias": antialias}
    return Letterbox({"input_size": [WIDTH, HEIGHT], "resize": resize, "pad": {"color": COLOR}, "clip": clip})


@pytest.mark.parametrize("antialias", [False, True], ids=["opencv", "pillow"])
def test_resizing_is_the_librarys(antialias):
    by_library(np.zeros((1, 1, 3), np.uint8), (1, 1), antialias)
    module, file = torch.nn.Module(), io.BytesIO()
    module.forward = lambda images: Resize((HEIGHT, WIDTH), antialias=antialias)(images)
    keywords = dict(input_names=["images"], dynamic_axes={"images": [2, 3]}, opset_version=OPSET, **BY_TRACING)
    torch.onnx.export(module, torch.zeros(1, 3, 7, 9), file, **keywords)
    session, stretching = open_session(file.getvalue()), letterbox(False, antialias)

    @given(st.integers(1, 150), st.integers(1, 150))
    @example(96, 128)
    @example(900, 31)
    def same(height, width):
        image = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        right = by_library(image, (WIDTH, HEIGHT), antialias).transpose(2, 0, 1)
        [[in_graph]] = session.run(None, {"images": np.float32(image.transpose(2, 0, 1)[None])})
        for found in (in_graph, stretching.fitted(image)):
            assert abs(found - right).max() <= 1.01

    same()


@pytest.mark.parametrize(("size", "inner"), [((640, 240), (64, 24)), ((10, 24), (20, 48)), ((999, 1), (64, 1))])
def test_image_goes_to_the_top_left_and_its_box_comes_back(size, inner):
    image, right = np.full((*size[::-1], 3), 50, np.uint8), np.full((HEIGHT, WIDTH, 3), COLOR)
    right[: inner[1], : inner[0]] = 50
    np.testing.assert_allclose(letterbox().fitted(image).transpose(1, 2, 0), right, atol=1e-4)
    rows = np.float32([[0, 0, *inner], [70, 50, 80, 60], [0, 0, 0, 0]]), np.float32([0.9, 0.8, 0]), np.arange(3)
    assert letterbox().detections(image, *rows).labels.tolist() == [0, 1]
    assert letterbox(clip=True).detections(image, *rows).boxes.tolist() == [[0, 0, *size]]
