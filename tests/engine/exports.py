"""Holding an exported detector against its host, on images of several sizes with no object and with many."""

import re
from functools import partial

import numpy as np
import PIL.Image
import pytest
import torch

from ciou_plugin.data.images import read_image
from ciou_plugin.engine.export_check import count_alike
from ciou_plugin.engine.export_graph import to_onnx
from ciou_plugin.engine.onnx_detector import OnnxPredictor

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


def assert_matches(host, whole, images):
    onnx = pytest.importorskip("onnx")
    contents = to_onnx(whole, {"classes": CLASSES})
    onnx.checker.check_model(contents)
    exported = OnnxPredictor(contents)
    pairs = list(zip(host.predict(images), exported.predict(images), strict=True))
    assert [len(found.scores) for found in pairs[0]] == [0, 0]
    assert sum(len(right.scores) >= 8 for right, _ in pairs) >= 2, [len(right.scores) for right, _ in pairs]
    for right, found in pairs[1:]:
        counts = count_alike(right, found, STRICT), len(right.scores), len(found.scores)
        assert len(set(counts)) == 1, counts
        np.testing.assert_allclose(found.scores, right.scores, rtol=2e-3)
        assert (found.rles is None) == (right.rles is None)
    return contents
