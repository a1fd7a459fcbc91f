"""`BoxLoss`, and WIoU's running mean in it."""

import copy
import json
import math
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
from torch import distributed, nn

from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import LOSSES as TABLE
from ciou_plugin.ops.losses import iou_loss, wiou_loss
from tests.ops import reference
from tests.ops.helpers import LOSSES, assert_close, python, value_and_gradient
from tools.benchmarks.boxes import pairs

PRED, TARGET = pairs(30)


@pytest.mark.parametrize("name", [name for name in TABLE if name != "wiou"])
def test_module_gives_the_functions_value_and_adds_nothing_to_a_checkpoint(name):
    loss = BoxLoss(TABLE[name].kind, "mean", **TABLE[name].settings)
    assert torch.equal(loss(PRED, TARGET), LOSSES[name](PRED, TARGET, reduction="mean"))
    assert not loss.state_dict()


def test_running_mean_starts_at_one_and_follows_the_weighted_rows_in_training_only(device):
    loss, mean = BoxLoss("wiou", momentum=0.2).to(device), 1.0
    for seed in range(3):
        pred, target, weight = (each.to(device) for each in (*pairs(300, seed), torch.arange(300) % 3))
        right = value_and_gradient(wiou_loss, pred, target, weight, running_mean=mean)
        for ours, theirs in zip(value_and_gradient(loss, pred, target, weight), right, strict=True):
            assert_close(ours, theirs)
        mean += 0.2 * (iou_loss(pred, target)[weight > 0].mean().item() - mean)
    value_and_gradient(loss.eval(), pred, target)
    assert loss.wiou_mean.item() == pytest.approx(mean)


def test_running_mean_moves_once_a_step_by_the_papers_momentum_however_many_levels_call_the_loss():
    whole, by_level, pred = BoxLoss("wiou"), BoxLoss("wiou"), PRED.clone().requires_grad_()
    levels = zip(pred.split([20, 7, 3]), TARGET.split([20, 7, 3]), strict=True)
    rows = torch.cat([by_level(*level) for level in levels])
    assert_close(rows, whole(PRED, TARGET))
    rows.sum().backward()
    moved = 0.0001 * (1 - iou_loss(PRED, TARGET).mean().item())
    assert 1 - by_level.wiou_mean.item() == pytest.approx(moved, rel=0.01)


def test_alpha_ciou_has_no_gate_as_in_its_authors_code():
    pred, target = torch.tensor([[0.0, 0, 10, 40]]), torch.tensor([[0.0, 0, 40, 10]])
    iou, _, D, V = reference.terms(pred[0].tolist(), target[0].tolist())
    assert_close(BoxLoss("alpha-ciou")(pred, target), [1 - iou**3 + D**3 + (V * V / (1 - iou + V)) ** 3])


def test_step_with_no_positive_or_an_overflow_leaves_the_running_mean_as_it_was(device):
    loss, pred, target = BoxLoss("wiou", "sum").to(device), PRED.to(device), TARGET.to(device)
    value_and_gradient(loss, pred, target)
    before = loss.wiou_mean.item()
    assert value_and_gradient(loss, pred[:0], target[:0])[0] == 0
    assert value_and_gradient(loss, pred, target, torch.zeros(30, device=device))[0] == 0
    assert value_and_gradient(loss, pred * math.inf, target)[0].isnan()
    assert loss.wiou_mean.item() == before < 1


def test_running_mean_is_saved_and_weights_pass_between_models_with_and_without_it():
    def model(kind):
        return nn.ModuleDict({"layer": nn.Linear(1, 1), "loss": BoxLoss(kind)})

    trained, resumed = model("wiou"), model("wiou")
    value_and_gradient(trained.loss, PRED, TARGET)
    saved, stock = trained.state_dict(), model("giou").state_dict()
    resumed.load_state_dict(saved)
    model("ciou").load_state_dict(saved)
    assert "loss.wiou_mean" in saved
    assert torch.equal(resumed.loss(PRED, TARGET), trained.loss(PRED, TARGET))
    resumed.load_state_dict(stock)
    assert resumed.loss.wiou_mean == 1 and "loss.wiou_mean" not in stock


def test_compiled_module_keeps_the_same_running_mean():
    torch.compiler.reset()
    eager, compiled = BoxLoss("wiou", "sum"), torch.compile(BoxLoss("wiou", "sum"), backend="aot_eager")
    for _ in range(2):
        assert_close(value_and_gradient(compiled, PRED, TARGET)[1], value_and_gradient(eager, PRED, TARGET)[1])
    assert compiled.wiou_mean.item() == pytest.approx(eager.wiou_mean.item()) != 1


def train_as(rank, store):
    """Process 1 has no positive in step 1, and skips its second loss throughout."""
    distributed.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    losses = nn.ModuleList([BoxLoss("wiou", momentum=0.5), BoxLoss("wiou", momentum=0.5)])
    if rank == 1:  # as `torch.multiprocessing.spawn` would hand them over
        sent = pickle.dumps(losses)
        del losses
        losses = pickle.loads(sent)
    averaged_copy = copy.deepcopy(losses)
    optimizer, means = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1), []
    for step in range(3):
        rows = pairs(0 if rank == step == 1 else 30, seed=rank)
        for loss in losses[: 2 - rank]:
            value_and_gradient(loss, *rows)
        optimizer.step()
        means.append([loss.wiou_mean.item() for loss in losses])
    assert averaged_copy[0].wiou_mean == 1
    distributed.destroy_process_group()
    return means


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_processes_agree_after_every_step_though_one_has_no_positive_or_skips_the_loss(tmp_path):
    def run(rank):
        return json.loads(
            python("-m", "tests.ops.test_loss_module", str(rank), str(tmp_path / "store"), GLOO_SOCKET_IFNAME="lo")
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(run, range(2))
    assert first == second
    S = [iou_loss(*pairs(30, seed)).mean().item() for seed in range(2)]
    assert first[0] == pytest.approx([0.5 + 0.25 * sum(S), 0.75 + 0.25 * S[0]])


if __name__ == "__main__":
    print(json.dumps(train_as(int(sys.argv[1]), sys.argv[2])))
