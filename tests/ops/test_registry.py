"""Losses of the user's own, and settings in brackets."""

import importlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin import BoxLoss, box_loss, box_overlap, diou_loss
from ciou_plugin.ops.loss_table import in_brackets, parse_loss
from ciou_plugin.ops.registry import find_kind, import_code, register_loss
from tests.ops.helpers import assert_close, refuses, value_and_gradient
from tools.benchmarks.boxes import pairs

pytestmark = pytest.mark.usefixtures("own_losses")
PRED, TARGET = pairs(30)
FILE = """
from ciou_plugin.ops.registry import register_loss
register_loss("mine")(lambda pred, target: {} * (pred - target).abs().sum(1))
"""


def l1(pred, target, scale=1.0):
    return scale * (pred - target).abs().sum(1)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weight", [None, torch.arange(30.0) % 3, (torch.arange(120.0) % 8 // 4).view(30, 4)])
def test_a_copy_of_diou_is_weighted_and_reduced_as_ours_is(reduction, weight):
    register_loss("copy")(diou_loss)
    pred = PRED if weight is None else PRED.index_fill(0, torch.tensor(0), torch.nan)
    found, right = (value_and_gradient(BoxLoss(kind, reduction), pred, TARGET, weight) for kind in ("copy", "diou"))
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs)
    assert_close(box_overlap(PRED, TARGET[:7], "copy"), box_overlap(PRED, TARGET[:7], "diou"))


def test_the_function_gets_float32_rows_with_no_autocast_and_never_an_empty_batch():
    @register_loss("strict")
    def strict(pred, target):
        assert len(pred) and (pred @ target.T).dtype is torch.float32
        return l1(pred, target)

    with torch.autocast("cpu"):
        assert box_loss("strict", PRED.half().view(5, 6, 4), TARGET.half().view(5, 6, 4)).shape == (5, 6)
    for rows, weight in ((0, None), (30, torch.zeros(30))):
        value, gradient = value_and_gradient(BoxLoss("strict", "mean"), PRED[:rows], TARGET[:rows], weight)
        assert value == 0 and not gradient.any()


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda p, t: l1(p, t).mean(), r"three ordinary boxes.*shape \(\)"),
        (lambda p, t: l1(p, t)[:, None], r"three ordinary boxes.*shape \(3, 1\)"),
        (lambda p, t: l1(p, t).squeeze(), "one ordinary box"),
        (lambda p, t: l1(p, t).tolist(), "returns a list"),
        (lambda p, t: l1(p, t).detach(), "no gradient"),
        (lambda p, t: l1(p, t).sqrt(), "a perfect prediction.*gradient is NaN"),
        (lambda p, t: l1(p, t) / (p[:, 3] - p[:, 1]), "no height.*value is NaN"),
        (lambda p, t: (p[:, 2] - p[:, 0] + 1).log(), "an inverted prediction"),
        (lambda p, t: p[:, 4], "three ordinary boxes.*out of bounds"),
        (lambda p, t, *, ratio: l1(p, t), "ratio"),
    ],
)
def test_the_first_boxes_that_a_function_fails_on_are_named(function, words):
    register_loss("bad")(function)
    with refuses(words):
        BoxLoss("bad")


def test_trying_a_function_draws_no_random_number_from_the_run_and_works_in_inference():
    register_loss("noisy")(lambda pred, target: l1(pred, target) * torch.rand(len(pred)))
    before = torch.get_rng_state()
    with torch.inference_mode():
        BoxLoss("noisy")
    assert torch.equal(torch.get_rng_state(), before)


def test_settings_go_in_brackets_and_wrong_ones_are_refused():
    register_loss("mine")(l1)
    assert_close(BoxLoss("mine(scale=2)")(PRED, TARGET), l1(PRED, TARGET, 2))
    assert_close(BoxLoss("CIoU( aspect_gate = 0 )")(PRED, TARGET), BoxLoss("ciou-ungated")(PRED, TARGET))
    with refuses("takes .*scale=1.0.*'size'"):
        BoxLoss("mine(size=2)")
    for text in ("mine(2)", "mine(scale=2", "mine(scale=print(1))", "mine(**{})", "mine(scale=1)(scale=2)", "mine()x"):
        with refuses("cannot be read"):
            BoxLoss(text)
    for name in ("CIoU", "original", "a b", l1):
        with refuses("cannot be called"):
            register_loss(name)


@given(
    st.sampled_from(["mine", "lab.losses:mine", "/a (1)/b.py:mine", r"C:\a (1)\b (2).py:my-loss"]),
    st.dictionaries(st.sampled_from("abc"), st.integers() | st.text("a:(),/'") | st.tuples(st.booleans())),
)
def test_what_is_written_in_brackets_reads_back(name, settings):
    loss = parse_loss(in_brackets(name, settings))
    assert (loss.kind, loss.settings) == (name, settings)


def test_a_kind_names_its_file_so_that_two_files_can_use_one_name(tmp_path):
    paths = [tmp_path / "one" / "json.py", tmp_path / "two (2)" / "my-loss.py"]
    for scale, path in enumerate(paths, 1):
        path.parent.mkdir()
        path.write_text(FILE.format(scale))
    assert_close(BoxLoss(f"{paths[0]}:mine")(PRED, TARGET), l1(PRED, TARGET))
    assert find_kind("mine") == find_kind("/moved/away.py:mine") == f"{paths[0]}:mine"
    assert_close(BoxLoss(f"{paths[1]}:mine")(PRED, TARGET), l1(PRED, TARGET, 2))
    assert hasattr(importlib.import_module("json"), "loads")
    with refuses("Several losses"):
        BoxLoss("mine")


def test_a_module_in_the_working_folder_is_imported_and_a_broken_file_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a_lab").mkdir()
    (tmp_path / "a_lab/losses.py").write_text(FILE.format(1))
    import_code("a_lab.losses")
    assert find_kind("mine") == "a_lab.losses:mine"
    (tmp_path / "broken.py").write_text("def")
    for source in ("broken.py", "gone.py", "gone", "", ".."):
        with refuses(f"{source} cannot be imported"):
            import_code(source)
