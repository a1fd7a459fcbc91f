"""`cluster_nms` in an exported or traced graph gives what it gives in Python, on inputs other than the example."""

import importlib.util
import io
import math
import re
from pathlib import Path

import pytest
import torch

from ciou_plugin import cluster_nms
from ciou_plugin.ops.nms import suppress
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.ops.helpers import assert_close, changed_options
from tools.benchmarks.boxes import crowd

pytestmark = pytest.mark.filterwarnings("ignore", "error::torch.jit.TracerWarning")
NAMES = ["boxes", "scores", "labels"]
NEW_TORCH = hasattr(torch.compiler, "is_exporting")
EVERYTHING = NMSOptions(beta=0.7, decay="distance", sigma=0.5, decay_beta=0.8, merge_threshold=0.4, min_score=0.05)


class Model(torch.nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, boxes, scores, labels=None):
        return tuple(suppress(boxes, scores, labels, self.options))


def scenes():
    boxes, scores, labels = crowd(400, labels=5)
    yield boxes, scores, labels
    yield boxes[:0], scores[:0], labels[:0]
    yield boxes[:1], scores[:1], labels[:1]
    yield boxes[:9] + 1000 * torch.arange(9)[:, None], scores[:9], labels[:9]  # no two touch
    yield boxes[:1].repeat(40, 1), torch.full((40,), 0.5), torch.arange(40) % 7 - 3  # ties
    chain = torch.tensor([0.0, 0, 10, 10]) + 2 * torch.arange(90)[:, None] * torch.tensor([1, 0, 1, 0])
    yield chain, torch.linspace(0.9, 0.1, 90), torch.zeros(90, dtype=torch.int64)
    boxes, scores = boxes[:60].clone(), scores[:60].clone()
    boxes[0, 0], boxes[1, 3], scores[2], scores[3], scores[4] = math.nan, math.inf, math.nan, math.inf, 0
    boxes[5], boxes[6] = boxes[7].flip(0), 0
    yield boxes, scores, labels[:60]


def exported(model, example, dynamo=False, any_count=True):
    onnx = pytest.importorskip("onnx")
    names = NAMES[: len(example)]
    if dynamo:
        count = torch.export.Dim("count")
        program = torch.onnx.export(model, example, input_names=names, dynamic_shapes=[{0: count}] * len(names))
        graph = program.model_proto
    else:
        file, axes = io.BytesIO(), {name: {0: "count"} for name in names if any_count}
        exporter = {"dynamo": False} if NEW_TORCH else {}
        torch.onnx.export(model, example, file, input_names=names, dynamic_axes=axes, opset_version=16, **exporter)
        graph = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(graph, full_check=True)
    assert {node.domain for node in graph.graph.node} == {""}
    return graph.SerializeToString()


def in_onnxruntime(graph):
    session = pytest.importorskip("onnxruntime").InferenceSession(graph, providers=["CPUExecutionProvider"])
    return lambda *scene: session.run(None, {name: each.numpy() for name, each in zip(NAMES, scene, strict=False)})


def in_openvino(graph):
    core = pytest.importorskip("openvino").Core()
    model = core.compile_model(core.read_model(graph), "CPU")
    return lambda *scene: model([each.numpy() for each in scene]).to_tuple()


RUNTIMES = [in_onnxruntime, *([in_openvino] if importlib.util.find_spec("openvino") else [])]


def assert_same(run, model, scenes):
    """Box by box, as rounding may swap two decayed scores that all but tie."""
    for scene in scenes:
        boxes, scores, keep = map(torch.as_tensor, run(*scene))
        right_boxes, right_scores, right_keep = model(*scene)
        assert (boxes.dtype, scores.dtype) == (right_boxes.dtype, right_scores.dtype)
        assert keep.sort().values.tolist() == right_keep.sort().values.tolist()
        assert_close(boxes[keep.argsort()], right_boxes[right_keep.argsort()], 2e-5)
        assert_close(scores[keep.argsort()], right_scores[right_keep.argsort()])
        rows = list(zip((-scores).tolist(), keep.tolist(), strict=True))
        assert rows == sorted(rows)


@pytest.mark.parametrize(
    "options",
    [
        NMSOptions(),
        EVERYTHING,
        RECIPE_NMS.for_detector(0.3, 20),
        NMSOptions(criterion="diou", iou_threshold=0, decay="overlap", merge_threshold=0, merge_power=0.5),
        NMSOptions(criterion="iou", iou_threshold=1, max_num=0),
    ],
)
def test_exported_nms_gives_the_same_result_for_any_number_of_boxes(options):
    model = Model(options)
    graph = exported(model, crowd(12))
    for runtime in RUNTIMES:
        assert_same(runtime(graph), model, scenes())


@pytest.mark.skipif(not NEW_TORCH, reason="the exporter that builds on torch.export is in the core environment")
@pytest.mark.parametrize(
    "options", [pytest.param(EVERYTHING, marks=pytest.mark.slow), RECIPE_NMS.for_detector(0.3, 20)]
)
def test_newer_exporter_gives_the_same_result(options):
    model = Model(options).eval()
    graph = exported(model, crowd(12), dynamo=True)
    for runtime in RUNTIMES:
        assert_same(runtime(graph), model, scenes())


def test_example_may_have_no_boxes_no_labels_and_doubles():
    model, doubles = Model(EVERYTHING), [(boxes.double(), scores.double()) for boxes, scores, _ in scenes()]
    assert_same(in_onnxruntime(exported(model, doubles[1])), model, doubles)


def test_exported_recipe_gives_the_same_result_on_real_images(candidates):
    model = Model(RECIPE_NMS.for_detector(0.01, 100))
    assert_same(in_onnxruntime(exported(model, crowd(12))), model, candidates[::15])


def test_traced_function_gives_the_same_result():
    def function(boxes, scores, labels):
        return tuple(cluster_nms(boxes, scores, labels / 2, **changed_options(RECIPE_NMS)))

    assert_same(torch.jit.trace(function, crowd(12)), function, scenes())


def test_graph_sorts_logits_but_leaves_out_those_that_it_would_weigh():
    boxes, scores, labels = crowd(50)
    scene, plain, weighing = (boxes, scores - 0.5, labels), Model(NMSOptions()), Model(RECIPE_NMS)
    assert_same(torch.jit.trace(plain, scene), plain, [scene])
    positive = [column[scores >= 0.5] for column in scene]
    assert_close(torch.jit.trace(weighing, tuple(positive))(*scene)[1], weighing(*positive)[1])


def run_manual(wanted):
    page, names = (Path(__file__).parents[2] / "docs" / "nms.md").read_text("utf-8"), {}
    first, *others = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(first + next(example for example in others if wanted in example), names)
    return names


def test_the_manuals_lines_put_our_loss_and_nms_into_a_torchvision_detector(monkeypatch):
    fcos = pytest.importorskip("torchvision.models.detection.fcos")
    monkeypatch.setattr(fcos, "generalized_box_iou_loss", fcos.generalized_box_iou_loss)  # to have it put back
    names = run_manual("torchvision")
    inputs = [names["image"]], [{"boxes": names["boxes"], "labels": names["labels"]}]
    ours = names["model"].train()(*inputs)["bbox_regression"]
    monkeypatch.undo()
    assert ours.requires_grad and 0 < ours != names["model"](*inputs)["bbox_regression"]


def test_examples_of_the_manual_run(tmp_path, monkeypatch):
    pytest.importorskip("onnx")
    monkeypatch.chdir(tmp_path)
    names = run_manual("onnx")
    assert (names["found"].keep.tolist(), names["keep"].tolist()) == ([0, 2, 1], [0, 2])
    assert_same(in_onnxruntime("nms.onnx"), names["Detect"](), scenes())


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_cuts_for_each_class_hold_in_a_graph(runtime):
    model = Model(NMSOptions(decay="excess", class_agnostic=True, class_min_scores=[0.9, 0.1, 0.5, 0, 0.3], max_num=9))
    examples = [(boxes, scores, labels % 5) for boxes, scores, labels in scenes()]
    assert_same(runtime(exported(model, examples[0])), model, examples)
