"""The steps around a network give in each runtime what they give in torch, for any size and any number of boxes."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, grid_sample

from ciou_plugin.data.records import Detections
from ciou_plugin.engine.export_check import count_alike
from ciou_plugin.engine.export_graph import to_onnx
from ciou_plugin.engine.onnx_detector import open_session
from ciou_plugin.hosts.export import pixels
from ciou_plugin.hosts.export.boxes import Found, above, by_anchor, clipped, with_spare
from ciou_plugin.hosts.export.regions import masks_of, pasted, pooled
from ciou_plugin.ops.options import RECIPE_NMS

pytest.importorskip("onnxruntime")
LEVELS = [SimpleNamespace(output_size=(6, 6), spatial_scale=1 / n, sampling_ratio=0, aligned=True) for n in (1, 8)]


class Blobs(torch.nn.Module):
    """A detector of bright places, whose classes are the three colours."""

    has_masks = True

    def __init__(self, resize):
        super().__init__()
        self.resize = resize

    def forward(self, image):
        size = pixels.rounded(pixels.size_of(image[..., 0]).double() * 0.75)
        image = pixels.pad(self.resize(image.permute(2, 0, 1), size), pixels.round_up(size, 8))[None] / 255
        cells = avg_pool2d(image, 8)
        rows, labels, scores = above(by_anchor(cells, 3), 0.6, 40)
        x, y = (by_anchor(torch.ones_like(cells[:, :1]).cumsum(axis), 1).index_select(0, rows) * 8 for axis in (3, 2))
        boxes = clipped(torch.cat([x - 17, y - 15, x + 9 * scores[:, None], y + 8], 1), size)
        found = Found(boxes, scores, labels).after_nms(RECIPE_NMS.for_detector(0.2, 25))
        regions = pooled([image, cells], LEVELS, with_spare(found.boxes), with_spare(found.labels).clamp(max=1))
        return *found, pasted(masks_of(regions, found.labels), found.boxes, size, 0.5)


def in_onnxruntime(contents):
    session = open_session(contents)
    return lambda image: session.run(None, {"image": image})


def in_openvino(contents):
    core = pytest.importorskip("openvino").Core()
    model = core.compile_model(core.read_model(contents), "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda image: model({"image": image}).to_tuple()


@pytest.mark.parametrize("resize", [pixels.resize_like_opencv, pixels.resize_like_pillow])
@pytest.mark.parametrize("runtime", [in_onnxruntime, in_openvino])
def test_runtime_gives_what_torch_gives(runtime, resize):
    if runtime is in_openvino:
        pytest.importorskip("openvino")
    model, random = Blobs(resize), np.random.default_rng(0)
    run = runtime(to_onnx(model, {}))
    for height, width, brightest in [(5, 9, 100), (61, 83, 256), (130, 47, 256)]:
        coarse = random.integers(0, brightest, (height // 7 + 1, width // 7 + 1, 3), np.uint8)
        image = coarse.repeat(7, 0).repeat(7, 1)[:height, :width].copy()
        (*found, masks), (*right, right_masks) = run(image), (each.numpy() for each in model(torch.from_numpy(image)))
        assert (len(right[1]) >= 8) == (brightest > 100)
        assert count_alike(Detections(*right), Detections(*found)) == len(right[1]) == len(found[1])
        np.testing.assert_allclose(found[1], right[1], atol=5e-4)
        assert masks.shape == right_masks.shape and (masks != right_masks).sum() <= 0.01 * right_masks.sum()


@pytest.mark.parametrize("count", [0, 3, 21])
def test_pasting_is_bilinear_sampling(count):
    torch.manual_seed(count)
    masks, corners, sides = torch.rand(count, 7, 7), torch.rand(count, 2) * 40 - 5, torch.rand(count, 2) * 30 + 1
    centres = torch.stack(torch.meshgrid(torch.arange(50), torch.arange(35), indexing="xy"), 2) + 0.5
    grid = (centres - corners[:, None, None]) / sides[:, None, None] * 2 - 1
    right = grid_sample(masks[:, None], grid, align_corners=False)[:, 0] >= 0.4
    assert torch.equal(pasted(masks, torch.cat([corners, corners + sides], 1), torch.tensor([35, 50]), 0.4), right)
