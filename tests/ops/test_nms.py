"""The NMS on real and large inputs, beside other implementations, and what it refuses."""

import inspect
import math
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import ops

from ciou_plugin import MERGE_ONLY_OPTIONS, RECIPE_OPTIONS, cluster_nms, multiclass_cluster_nms
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends import plain
from ciou_plugin.ops.backends.cpu import table
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import MAX_BOXES, RECIPE_NMS, NMSOptions
from tests.ops import reference
from tests.ops.helpers import assert_close, assert_nms_matches_reference, changed_options, refuses
from tools.benchmarks.boxes import crowd
from tools.benchmarks.matrix_iteration import matrix_nms

RECIPE = RECIPE_NMS.in_effect()
PAPER = {"decay": "distance", "merge_threshold": 0.8}
BOXES, SCORES, LABELS = crowd(40)
TOO_MANY = {"boxes": BOXES[:1].expand(MAX_BOXES + 1, 4), "scores": SCORES[:1].expand(MAX_BOXES + 1), "labels": None}


def torchvision_per_class(boxes, scores, labels, threshold):
    """Its ties are in no stated order, so it gets ranks for scores."""
    order = scores.argsort(descending=True, stable=True)
    ranks, kept = -order.argsort().to(boxes.dtype), torch.zeros(len(scores), dtype=torch.bool)
    for label in labels.unique():
        rows = (labels == label).nonzero()[:, 0]
        kept[rows[ops.nms(boxes[rows], ranks[rows], threshold)]] = True
    return order[kept[order]]


@pytest.mark.parametrize("threshold", [0.5, 0.65])
def test_plain_criterion_keeps_what_torchvision_keeps_on_every_real_image(candidates, threshold):
    assert len(candidates) == 1500
    for scene in candidates:
        keep = cluster_nms(*scene, criterion="iou", iou_threshold=threshold).keep
        assert torch.equal(keep, torchvision_per_class(*scene, threshold))


def test_recipe_matches_the_reference_on_real_images(candidates):
    for scene in candidates[::100]:
        assert_nms_matches_reference("cpu", scene, **RECIPE)


@pytest.mark.parametrize("decay_and_merge", [False, True])
def test_result_is_that_of_the_papers_matrix_iteration(decay_and_merge):
    boxes, scores, labels = crowd(600)
    right = matrix_nms(boxes.double(), scores.double(), labels, decay_and_merge)
    found = cluster_nms(boxes, scores, labels, criterion="diou", **(PAPER if decay_and_merge else {}))
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, 2e-5)


def test_many_boxes_of_one_label_match_the_reference():
    """Enough for the kernel's tree, with one box over all the rest and one far away."""
    boxes, scores, _ = crowd(900, extent=500)
    boxes[0], boxes[1] = torch.tensor([-9.0, -9, 600, 600]), torch.tensor([3e4, 3e4, 3.1e4, 3.1e4])
    scores[0] = 1
    for options in ({}, RECIPE, {"max_num": 30, "merge_threshold": 0.6}):
        assert_nms_matches_reference("cpu", (boxes, scores), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_boxes_at_any_distance_keep_what_the_torch_path_keeps(dtype):
    """A crowd, a pile with one centre, and single boxes ever farther away, up to the largest numbers."""
    boxes, scores, _ = crowd(1500, extent=700)
    boxes = boxes.to(dtype)
    boxes[:100] = torch.tensor([-1, -1, 1, 1]) * torch.arange(1, 101)[:, None]
    boxes[100:200] += 2 ** torch.arange(100.0, dtype=dtype)[:, None]
    boxes[200], boxes[201] = torch.finfo(dtype).max, torch.finfo(dtype).min
    options = NMSOptions(criterion="iou")
    assert torch.equal(suppress(boxes, scores, None, options).keep, plain.nms(boxes, scores, None, options)[2])


def test_far_box_does_not_spoil_the_tree():
    """The time follows the number of leaves that a box meets, which their size tells without a clock."""

    @numba.njit
    def lay_out(boxes, scores):
        count = len(scores)
        cells, ranks, places, keys = np.empty((4, count), np.int64)
        blocks, space = np.empty(table.table_size(count) * table.BLOCK, np.float32), np.empty(4 * count, np.int64)
        table.fill(blocks, boxes, scores, np.arange(count), cells, (ranks, places, keys, space))
        return places

    def leaf_size(boxes):
        leaves = boxes[lay_out(boxes.numpy(), scores.numpy())].view(-1, table.WIDTH, 4)
        return (leaves[..., 2:].amax(1) - leaves[..., :2].amin(1)).sum(1).median()

    boxes, scores, _ = crowd(100_000, extent=10_000)
    near = leaf_size(boxes)
    boxes[0] += 1e9
    assert leaf_size(boxes) < 1.2 * near < 1000


@pytest.mark.parametrize("count", [511, 512, 513, 4097, 9999, 10_001])
def test_meaning_does_not_change_with_the_number_of_boxes(count):
    boxes, scores, labels = crowd(count, labels=1, extent=10 * math.isqrt(count))
    scores = scores.round(decimals=2)  # many ties
    assert torch.equal(
        cluster_nms(boxes, scores, criterion="iou").keep, torchvision_per_class(boxes, scores, labels, 0.5)
    )


def test_torch_path_agrees_with_the_kernel_across_its_tiles(monkeypatch):
    monkeypatch.setattr(plain, "ROWS", 16)
    monkeypatch.setattr(plain, "COLUMNS", 48)
    scene = crowd(250, labels=3)
    for options in (NMSOptions(), RECIPE_NMS):
        for ours, right in zip(plain.nms(*scene, options), suppress(*scene, options), strict=True):
            assert_close(ours, right, 2e-5)


def test_route_for_a_gpu_with_no_triton_gives_the_same_result():
    found = backends.by_way_of_cpu("nms", BOXES, SCORES, LABELS, RECIPE_NMS)
    assert all(map(torch.equal, found, suppress(BOXES, SCORES, LABELS, RECIPE_NMS)))
    assert backends.by_way_of_cpu("nms", BOXES, -SCORES, None, RECIPE_NMS) is None


def test_float64_keeps_its_precision_in_scores_and_boxes():
    boxes, scores = BOXES.double() + 1e9, 0.5 + 1e-12 * SCORES.double()
    found = cluster_nms(boxes, scores, LABELS, **RECIPE)
    for ours, right in zip(found, reference.nms(boxes, scores, LABELS, **RECIPE), strict=True):
        assert_close(ours, right, 1e-12)


ROW = st.tuples(
    st.integers(0, 6), st.integers(0, 6), st.integers(1, 9), st.integers(1, 9), st.integers(-2, 3), st.integers(0, 1)
)


@given(st.lists(ROW, min_size=1, max_size=70), st.sampled_from([0.0, 0.25, 0.5]))
def test_boxes_on_a_grid_with_tied_scores_match_the_reference(rows, threshold):
    rows = torch.tensor(rows)
    scene = torch.cat([rows[:, :2], rows[:, :2] + rows[:, 2:4]], 1), rows[:, 4], rows[:, 5]
    assert_nms_matches_reference("cpu", scene, criterion="iou", iou_threshold=threshold)


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1, max_size=60))
def test_each_label_keeps_its_first_copy_of_one_box(labels):
    labels = labels + labels[::-1]
    keep = cluster_nms(BOXES[:1].expand(len(labels), 4), torch.ones(len(labels)), torch.tensor(labels)).keep
    assert keep.tolist() == sorted({labels.index(label) for label in labels})


def test_threads_do_not_disturb_each_other():
    scenes = [crowd(700, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda scene: suppress(*scene, RECIPE_NMS), scenes))
    for scene, result in zip(scenes, found, strict=True):
        assert all(map(torch.equal, result, suppress(*scene, RECIPE_NMS)))


def test_compiled_model_may_end_in_the_nms():
    torch.compiler.reset()
    compiled = torch.compile(
        lambda boxes, scores: cluster_nms(boxes + 1, scores, decay="overlap").keep, backend="eager"
    )
    for count in (40, 20):
        right = cluster_nms(BOXES[:count] + 1, SCORES[:count], decay="overlap").keep
        assert torch.equal(compiled(BOXES[:count], SCORES[:count]), right)


def test_function_and_options_have_the_same_keywords_and_defaults():
    assert list(inspect.getfullargspec(cluster_nms).kwonlydefaults.items()) == list(NMSOptions().keywords().items())


def test_options_store_numpy_numbers_as_python_numbers():
    options = NMSOptions(iou_threshold=np.float32(0.25), beta=2, max_num=np.int64(3))
    assert [type(each) for each in (options.iou_threshold, options.beta, options.max_num)] == [float, float, int]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"boxes": BOXES.tolist()}, "boxes is a list"),
        ({"boxes": torch.zeros(40, 5)}, r"boxes has shape \(40, 5\).*\(N, 4\)"),
        ({"boxes": BOXES[None]}, r"boxes has shape \(1, 40, 4\)"),
        (TOO_MANY, "16,000,001 boxes are more"),
        ({"scores": SCORES[:, None]}, r"scores has shape \(40, 1\).*\(40,\)"),
        ({"scores": SCORES.to("meta")}, "scores is on meta"),
        ({"labels": LABELS[1:]}, r"labels has shape \(39,\)"),
        ({"labels": LABELS[1:], "class_agnostic": True}, r"labels has shape \(39,\)"),
        ({"labels": 0.5}, "labels is a float"),
        ({"criterion": "giou"}, "criterion is 'giou'.*'iou', 'diou' or 'ciou'"),
        ({"decay": "gaussian"}, "decay is 'gaussian'.*None, 'overlap', 'distance' or 'excess'"),
        ({"decay": False}, "decay is False"),
        ({"iou_threshold": 50}, "iou_threshold is 50.*from 0 to 1"),
        ({"iou_threshold": [0.5]}, r"iou_threshold is \[0.5\]"),
        ({"iou_threshold": "0.5"}, "iou_threshold is '0.5'"),
        ({"merge_threshold": math.nan}, "merge_threshold is nan"),
        ({"merge_threshold": True}, "merge_threshold is True"),
        ({"sigma": 0}, "sigma is 0.*positive"),
        ({"beta": -1}, "beta is -1"),
        ({"decay_beta": math.inf}, "decay_beta is inf"),
        ({"decay_threshold": 1}, "decay_threshold is 1.*below 1"),
        ({"merge_power": 0}, "merge_power is 0"),
        ({"min_score": -0.1}, "min_score is -0.1"),
        ({"max_num": -1}, "max_num is -1.*None for no limit"),
        ({"max_num": 10.5}, "max_num is 10.5"),
        ({"class_agnostic": "yes"}, "class_agnostic is 'yes'"),
        ({"class_min_scores": 0.5}, "class_min_scores is 0.5.*a score for each class"),
        ({"class_min_scores": {"cat": 0.5}}, "in label order"),
        ({"class_min_scores": [0.5, -1]}, r"class_min_scores\[1\] is -1"),
        ({"class_min_scores": [0.5], "labels": torch.arange(40)}, "cuts for the labels 0 to 0"),
        ({"class_min_scores": [0.5], "labels": None}, "one cut for each class"),
    ],
)
def test_bad_input_is_named(change, message):
    with refuses(message):
        cluster_nms(**{"boxes": BOXES, "scores": SCORES, "labels": LABELS, **change})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sigma": 0.123}, "sigma has no effect without decay:"),
        ({"decay": "overlap", "decay_threshold": 0.123}, "decay_threshold has no effect without decay='excess'"),
        ({"criterion": "iou", "beta": 1.23}, "beta has no effect without criterion='diou' or 'ciou'"),
        ({"merge_power": 1.23}, "merge_power has no effect without merge_threshold"),
    ],
)
def test_an_option_is_not_ignored_in_silence(options, message):
    with pytest.warns(UserWarning, match=message):
        cluster_nms(torch.zeros(1, 4), torch.ones(1), **options)


@pytest.mark.parametrize(("own", "detectors", "cap"), [(None, None, None), (None, -1, None), (5, -1, 5), (5, 3, 3)])
def test_cap_is_the_lower_of_the_options_and_the_detectors(own, detectors, cap):
    assert NMSOptions(max_num=own).for_detector(0.05, detectors).max_num == cap


def test_detectors_threshold_is_no_keyword():
    assert changed_options(RECIPE_NMS.for_detector(0.3)) == changed_options(RECIPE_NMS)
    assert NMSOptions(**changed_options(RECIPE_NMS)) == RECIPE_NMS


def test_switching_the_decay_off_resets_its_options_only():
    options = NMSOptions(decay="distance", sigma=0.5, decay_beta=1, merge_threshold=0.7, beta=2)
    assert changed_options(options.without("decay")) == {"beta": 2, "merge_threshold": 0.7}
    assert changed_options(RECIPE_NMS.without("merge_threshold").without("decay")) == {"iou_threshold": 0.6}


def test_options_in_effect_spell_out_defaults_and_leave_out_the_unused():
    assert RECIPE_NMS.in_effect() == {**RECIPE_OPTIONS, "beta": 1.0, "sigma": 0.2, "decay_threshold": 0.35}
    plain_rule = {"criterion": "iou", "iou_threshold": 0.5, "min_score": 0.0, "class_agnostic": True}
    assert NMSOptions(**plain_rule).in_effect() == plain_rule


@pytest.mark.parametrize("class_agnostic", [False, True])
@pytest.mark.parametrize("rule", [{}, RECIPE_OPTIONS])
def test_cuts_for_each_class_come_after_the_nms_and_before_the_cap(device, rule, class_agnostic):
    boxes, scores, labels = (each.to(device) for each in crowd(120, labels=3))
    cuts = [0.95, 0.1, 0.5]
    whole = cluster_nms(boxes, scores, None if class_agnostic else labels, **rule)
    passing = whole.scores > torch.tensor(cuts, device=device)[labels[whole.keep]]
    cap = int(passing.sum()) - 1
    assert not passing[:cap].all()
    found = cluster_nms(
        boxes, scores, labels, class_min_scores=cuts, max_num=cap, class_agnostic=class_agnostic, **rule
    )
    assert all(torch.equal(ours, right[passing][:cap]) for ours, right in zip(found, whole, strict=True))


def test_merging_alone_returns_the_boxes_and_scores_of_plain_nms():
    boxes, scores, labels = crowd(400, labels=3)
    kept, final, keep = cluster_nms(boxes, scores, labels, iou_threshold=0.65, **MERGE_ONLY_OPTIONS)
    assert torch.equal(keep, ops.batched_nms(boxes, scores, labels, 0.65)) and torch.equal(final, scores[keep])
    assert not torch.equal(kept, boxes[keep])


@pytest.mark.parametrize("dtype", ["float32", ">f8", "uint16"])
def test_arrays_in_give_arrays_out(dtype):
    boxes = BOXES.abs().numpy().astype(dtype)[::-1]
    boxes.flags.writeable = False
    found = cluster_nms(boxes, SCORES.numpy(), LABELS.numpy().astype(np.uint32), **RECIPE_OPTIONS)
    right = cluster_nms(torch.tensor(boxes.tolist()), SCORES, LABELS, **RECIPE_OPTIONS)
    [of_batch] = multiclass_cluster_nms(boxes[None], SCORES.numpy()[None, :, None])
    assert all(isinstance(column, np.ndarray) for column in (*found, *of_batch)) and len(of_batch.keep)
    for ours, expected in zip(found, right, strict=True):
        assert_close(torch.from_numpy(ours), expected, 2e-5)
