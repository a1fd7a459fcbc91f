"""Holding an exported detector against its host, on images of several sizes with no object and with many."""

import re
from functools import partial

import numpy as np
import PIL.Image
import pytest
import torch

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

import onnx

from ciou_plugin.data.pixels import read_image, read_pixels
from ciou_plugin.data.records import Detections
from ciou_plugin.hosts.export.check import count_alike, without_rounding
from ciou_plugin.hosts.export.predictor import OnnxPredictor
from ciou_plugin.hosts.export.tracing import to_onnx
from tests.hosts.export.tensorrt import assert_tensorrt_takes

CLASSES = ("a", "b", "c")
GREY = 110
STRICT = 0.01  # a tenth of the command's tolerance


def pictures(folder):
    """A blank image, then busy ones that are enlarged and shrunk, portrait and landscape."""
    random, images = np.random.default_rng(0), []
    for number, size in enumerate([(90, 70), (53, 41), (160, 333), (401, 150)]):
        coarse = random.integers(0, 256, (12, 12, 3)) if number else np.full((12, 12, 3), GREY)
        PIL.Image.fromarray(coarse.astype(np.uint8)).resize(size).save(folder / f"{number}.png")
        images.append(read_image(folder / f"{number}.png"))
    return images


def enliven(model, host, image):
    """Untrained heads give every box all but one score, and rounding would then decide their order.

    So each layer gets random weights, scaled until its outputs for `image` have a spread.
    """
    generator, hooks = torch.Generator().manual_seed(0), {}

    def rescale(layer, inputs, _, spread):
        hooks.pop(layer).remove()
        layer.weight.data = torch.randn(layer.weight.shape, generator=generator)
        layer.weight.data *= spread / (layer.forward(*inputs) - layer.forward(inputs[0] * 0)).std()
        return layer.forward(*inputs)

    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.ConvTranspose2d | torch.nn.Linear):
            is_score = re.search(r"(cls|cls_score|logits|obj|centerness|convs_pred|predictor)(\.\d)?$", name)
            spread = 1.5 if is_score else 0.2
            hooks[layer] = layer.register_forward_hook(partial(rescale, spread=spread))
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.weight.data.fill_(1)  # residual blocks start switched off
    next(host.predict([image]))
    for hook in hooks.values():
        hook.remove()


def silence_blank(host, blank, set_threshold):
    """Raise the score threshold until the host finds nothing in that image."""
    for threshold in 0.002 * 1.3 ** np.arange(24):
        set_threshold(float(threshold))
        if not len(next(host.predict([blank])).scores):
            return
    raise AssertionError("The blank image has detections at every threshold.")


def assert_same(rights, founds):
    for right, found in zip(rights, founds, strict=True):
        counts = count_alike(right, found, STRICT), len(right.scores), len(found.scores)
        assert len(set(counts)) == 1, counts
        np.testing.assert_allclose(found.scores, right.scores, rtol=2e-3)
        assert (found.rles is None) == (right.rles is None)


def assert_matches(host, network, images):
    """In both forms of file, unless it is an R-CNN. Random layers would make much of one grey level."""
    contents = to_onnx(network, {"classes": CLASSES})
    onnx.checker.check_model(contents)
    types = {each.type.tensor_type.elem_type for each in onnx.shape_inference.infer_shapes(contents).graph.value_info}
    assert not types & {onnx.TensorProto.DOUBLE, onnx.TensorProto.UINT8}
    images = [without_rounding(network.preparation, read_pixels(image.path), times=2) for image in images]
    rights = list(host.predict(images))
    counts = [len(right.scores) for right in rights]
    assert counts[0] == 0 and sum(count >= 8 for count in counts) >= 2, counts
    assert_same(rights, OnnxPredictor(contents).predict(images))
    if not network.cascade:
        assert_fixed_shape_matches(host, network, images)


def assert_fixed_shape_matches(host, network, images):
    """Four images in batches of three, with as many candidates as the host has."""
    about, cap = {"classes": CLASSES, **network.fitting(150, 96)}, 12
    about |= network.fitting(160, 96) if network.preparation.padding.divisor == 1 else {}
    width, height = about["input_size"]
    contents = to_onnx(network, about | {"candidates": 500, "max_detections": cap}, (3, 3, height, width))
    assert_tensorrt_takes(contents)
    images = [np.array(PIL.Image.fromarray(image).resize((width, height))) for image in images]
    inputs = [network.host_input(torch.from_numpy(image).permute(2, 0, 1).float()) for image in images]
    rights = [host.run([each])[0] for each in inputs]
    assert max(len(right.scores) for right in rights) >= 8
    rights = [Detections(*(column[:cap] for column in right[:3])) for right in rights]
    assert_same(rights, OnnxPredictor(contents).predict(images))
