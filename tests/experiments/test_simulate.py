import json

import numpy as np
import pytest
import torch
from PIL import Image

from ciou_plugin.experiments.simulate import cases
from ciou_plugin.experiments.simulate.cases import LOSSES, RATES, descend, losses_for, simulate, trace
from ciou_plugin.experiments.simulate.pictures import ANIMATED_START, TARGET
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.losses import iou_loss

# The mean error at steps 20, 40, 80, 160 and 200 of all 1,715,000 cases, from a separate program in float64.
REFERENCE = {
    False: {
        "iou": [3.669, 3.563, 3.484, 3.460, 3.431],
        "giou": [2.359, 1.445, 0.540, 0.188, 0.0169],
        "diou": [2.966, 2.082, 0.702, 0.177, 0.0306],
        "ciou": [2.966, 2.082, 0.701, 0.177, 0.0305],
        "ciou_ungated": [2.819, 1.875, 0.520, 0.150, 0.0043],
    },
    True: {
        "iou": [3.627, 3.522, 3.475, 3.472, 3.430],
        "giou": [2.538, 2.121, 1.543, 1.088, 0.878],
        "diou": [1.344, 0.418, 0.241, 0.232, 0.0024],
        "ciou_ungated": [1.026, 0.287, 0.239, 0.230, 0.0024],
    },
}


def stepped(boxes, name, published):
    """How one step at rate 1 moves each box."""
    moved = np.array(boxes, np.float64)
    descend(moved, TARGET, name, published, RATES[:1])
    return (moved - boxes) / RATES[0]


def corners(boxes):
    return torch.cat([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2], 1)


@pytest.mark.parametrize("published", [False, True])
def test_the_errors_are_those_of_the_reference(published, monkeypatch):
    monkeypatch.setattr(cases, "LOSSES", {name: LOSSES[name] for name in REFERENCE[published]})
    simulation = simulate(210, published)
    for name, expected in REFERENCE[published].items():
        assert simulation.curves[name][[20, 40, 80, 160, 200]] / simulation.cases == pytest.approx(expected, rel=0.05)
        assert simulation.surfaces[name].sum() == pytest.approx(simulation.curves[name][-1])


@pytest.mark.parametrize(
    ("name", "published", "direction"),
    [
        ("giou", True, [-0.055556, 0, 0.277778, -0.333333]),
        ("giou", False, [-0.166667, 0, 0.25, -0.083333]),
        ("diou", True, [-0.549704, -0.046154, 0.121006, 0.048402]),
        ("diou", False, [-0.162485, -0.046154, 0.072604, 0.096805]),
    ],
)
def test_a_box_apart_from_its_target_takes_the_worked_direction(name, published, direction):
    assert stepped([[2, 0.3, 1, 2]], name, published)[0] / 2 == pytest.approx(direction, abs=1e-6)


@pytest.mark.parametrize("name", LOSSES)
def test_a_true_step_follows_autograd(name):
    boxes = np.random.default_rng(0).uniform([-1, -1, 0.3, 0.3], [1, 1, 2, 2], (203, 4))
    pred, target = torch.tensor(boxes, requires_grad=True), torch.tensor(TARGET[None])
    a, b = corners(pred), corners(target).expand(203, 4)
    BoxLoss(LOSSES[name].kind, "sum", **LOSSES[name].settings)(a, b).backward()
    expected = -(1 + iou_loss(a.detach(), b))[:, None] * pred.grad
    np.testing.assert_allclose(stepped(boxes, name, False), expected, atol=1e-10)


@pytest.mark.parametrize("published", [False, True])
def test_in_the_animation_giou_swells_most_and_iou_never_moves(published):
    paths = {name: trace(ANIMATED_START, TARGET, name, published) for name in losses_for(published)}
    largest = {name: (path[:, 2] * path[:, 3]).max() for name, path in paths.items()}
    assert max(largest, key=largest.get) == "giou"
    assert largest["giou"] > 3
    assert (paths["iou"] == ANIMATED_START).all()


def test_the_command_saves_its_pictures_and_never_overwrites_them(ciou, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # which must not stop it
    summary = json.loads(ciou("simulate", "--points", 10, "--gradients", "published", "--json", cwd=tmp_path).stdout)
    assert list(summary["total_error"]) == ["iou", "giou", "diou", "ciou", "ciou_ungated"]
    assert (summary["cases"], len(summary["mean_error"]["giou"])) == (3430, len(RATES) + 1)
    assert summary["total_error"]["giou"] > 100 * summary["total_error"]["diou"]
    folder = tmp_path / summary["work_dir"]
    assert sorted(Image.open(folder / name).n_frames for name in summary["pictures"]) == [1, 1, 1, 1, 51]
    assert "already holds" in ciou("simulate", "--work-dir", folder, status=1).stderr
