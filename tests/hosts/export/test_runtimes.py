"""The steps around a network give in each runtime what they give in torch, in both forms of file."""

import importlib.util
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d, grid_sample

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx

from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.export.boxes import Decoder, FinalSteps, Level, by_anchor
from ciou_plugin.hosts.export.check import count_alike
from ciou_plugin.hosts.export.images import Pad, Preparation, Resize
from ciou_plugin.hosts.export.network import Network
from ciou_plugin.hosts.export.regions import Cascade, pasted, pooled
from ciou_plugin.hosts.export.tracing import to_onnx
from ciou_plugin.ops.options import NMSOptions
from tests.hosts.export.tensorrt import assert_tensorrt_takes
from tools.runtimes import RUNTIMES

POOLERS = [SimpleNamespace(output_size=(6, 6), spatial_scale=1 / n, sampling_ratio=0, aligned=True) for n in (1, 8)]
NMS = NMSOptions(iou_threshold=0.4, decay="distance", merge_threshold=0.4, class_min_scores=(0.2, 0.7, 0.3))
DECODER = Decoder(lambda priors, deltas: priors + deltas, clips=True)


class Blobs(Network):
    """A detector of bright places, whose classes are the three colours. With masks it is an R-CNN."""

    final = FinalSteps(NMS.for_detector(0.2, 25), least_side=0)

    def __init__(self, masks):
        super().__init__()
        self.model = torch.nn.Identity()
        if masks:
            self.cascade = Cascade([(self.box_head, DECODER)], lambda scores: scores, 0.55, [self.mask_head])

    def layers(self, images):
        return images, avg_pool2d(images, 8)

    def levels(self, outputs):
        scores = by_anchor(outputs[1], 3)
        x, y = (by_anchor(torch.ones(1, 1, *outputs[1].shape[2:]).cumsum(axis), 1) * 8 for axis in (3, 2))
        deltas = torch.cat([scores, scores[:, :1]], 1) * 9
        yield Level(torch.cat([x - 24, y - 22, x + 5, y + 4], 1), deltas, DECODER, scores, 0.6, 40)

    def proposals(self, features, images, size):
        return next(self.levels(features)).candidates(size).boxes

    def mask_head(self, features, boxes):
        return pooled(features, POOLERS, boxes, (boxes[:, 0] > 10).long()) - 0.5

    def box_head(self, features, boxes):
        scores = self.mask_head(features, boxes)[:, :, 3, 3] + 0.5
        return torch.cat([scores, scores[:, :1]], 1), boxes * 0.01


def blobs(masks=False, antialias=False):
    steps = [Resize(factors=(0.75, 0.75), antialias=antialias)]
    network = Blobs(masks)
    network.preparation = Preparation(steps, False, torch.zeros(3, 1, 1), torch.full((3, 1, 1), 255.0), Pad(divisor=8))
    return network


def picture(height, width, brightest=256, seed=0):
    coarse = np.random.default_rng(seed).integers(0, brightest, (height // 7 + 1, width // 7 + 1, 3), np.uint8)
    return coarse.repeat(7, 0).repeat(7, 1)[:height, :width].copy()


def opened(runtime, path):
    if runtime == "opencv":
        pytest.importorskip("cv2", minversion="5")
    if runtime == "openvino" and not importlib.util.find_spec("openvino"):
        pytest.skip("OpenVINO is in the core environment")
    if runtime in ("wasm", "webgpu") and not shutil.which("npm", path=Path(sys.prefix, "bin")):
        pytest.skip("Node.js is in the core environment")
    return RUNTIMES[runtime](path)


@pytest.fixture(scope="module", params=[False, True], ids=["boxes", "masks"])
def any_size(request, tmp_path_factory):
    model, path = blobs(masks=request.param, antialias=request.param), tmp_path_factory.mktemp("any") / "a.onnx"
    path.write_bytes(to_onnx(model, {}))
    return model, path


def test_file_of_any_size_has_no_float64_and_only_casts_its_bytes(any_size):
    graph = onnx.shape_inference.infer_shapes(onnx.load(any_size[1])).graph
    types = [each.type.tensor_type.elem_type for each in graph.value_info]
    assert len(types) > 200 and not {onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT8} & set(types)
    assert [node.op_type for node in graph.node if "image" in node.input] == ["Cast"]


@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino", "wasm", "webgpu"])
def test_file_of_any_size_gives_what_torch_gives(runtime, any_size):
    model, path = any_size
    with opened(runtime, path) as run:
        for image in picture(5, 9, 100), picture(61, 83), picture(130, 47):
            found, right = run(image), [each.numpy() for each in model.any_size(torch.from_numpy(image))]
            assert (len(right[1]) >= 8) == (image.max() > 100)
            assert count_alike(Detections(*right[:3]), Detections(*found[:3])) == len(right[1]) == len(found[1])
            np.testing.assert_allclose(found[1], right[1], atol=2e-3)
            for masks, right_masks in zip(found[3:], right[3:], strict=True):
                assert masks.shape == right_masks.shape and (masks != right_masks).sum() <= 0.01 * right_masks.sum()


@pytest.fixture(scope="module")
def fixed_shape(tmp_path_factory):
    path = tmp_path_factory.mktemp("fixed") / "a.onnx"
    path.write_bytes(to_onnx(blobs(), {"candidates": 60, "max_detections": 25}, (3, 3, 45, 64)))
    assert_tensorrt_takes(path.read_bytes())
    return path


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_file_of_fixed_shapes_gives_what_the_other_forms_steps_give(runtime, fixed_shape):
    images = np.stack([picture(45, 64), picture(45, 64, 100), picture(45, 64, seed=1)])
    images, network = np.ascontiguousarray(images.transpose(0, 3, 1, 2), np.float32), blobs()
    with opened(runtime, fixed_shape) as run:
        outputs = run(images)
    assert [each.shape for each in outputs] == [(3, 25, 4), (3, 25), (3, 25)]
    for image, *found in zip(torch.from_numpy(images), *outputs, strict=True):
        right, _ = network.detect(network.preparation.normalised(image[None]), torch.tensor([45, 64]), torch.ones(2))
        right, count = Detections(*(each.numpy() for each in right)), len(right.scores)
        assert (count >= 8) == (image.max() > 100)
        assert count_alike(right, Detections(*found), 0.1 if runtime == "float16" else 1e-3) == count
        assert not any(column[count:].any() for column in found)


@pytest.mark.parametrize("count", [0, 3, 21])
def test_pasting_is_bilinear_sampling(count):
    torch.manual_seed(count)
    masks, corners, sides = torch.rand(count, 7, 7), torch.rand(count, 2) * 40 - 5, torch.rand(count, 2) * 30 + 1
    centres = torch.stack(torch.meshgrid(torch.arange(50), torch.arange(35), indexing="xy"), 2) + 0.5
    grid = (centres - corners[:, None, None]) / sides[:, None, None] * 2 - 1
    right = grid_sample(masks[:, None], grid, align_corners=False)[:, 0] >= 0.4
    assert torch.equal(pasted(masks, torch.cat([corners, corners + sides], 1), torch.tensor([35, 50]), 0.4), right)


@pytest.mark.parametrize("form", ["any size", "fixed"])
def test_fault_of_ours_keeps_its_traceback_and_one_of_the_layers_gets_a_sentence(form, monkeypatch):
    def export():
        return to_onnx(blobs(), {"candidates": 9, "max_detections": 5}, (1, 3, 32, 32) if form == "fixed" else None)

    def broken(self, outputs):
        return torch.nn.functional.interpolate(outputs[0])  # which raises inside torch

    monkeypatch.setattr(Blobs, "levels", broken)
    with pytest.raises(ValueError, match="scale_factor") as caught:
        export()
    assert not isinstance(caught.value, UserError)
    monkeypatch.setattr(Blobs, "layers", lambda self, images: broken(self, [images]))
    with pytest.raises(UserError, match="layers ONNX has operators for"):
        export()
