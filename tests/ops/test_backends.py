"""Choosing a back end, and falling back when a kernel fails."""

import importlib.util
import json
import warnings
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ciou_plugin import box_overlap, ciou_loss, cluster_nms
from ciou_plugin.ops import backends
from ciou_plugin.ops.loss_module import BoxLoss
from ciou_plugin.ops.loss_table import KINDS
from ciou_plugin.ops.losses import box_loss
from ciou_plugin.ops.options import RECIPE_NMS
from tests.ops.helpers import VARIANTS, assert_close, python, refuses, value_and_gradient
from tools.benchmarks.boxes import crowd, pairs

HAS_TRITON = importlib.util.find_spec("triton") is not None
interpreted = pytest.mark.skipif(not HAS_TRITON or torch.cuda.is_available(), reason="needs Triton's interpreter")
PRED, TARGET = pairs(20)
SCENE = crowd(40)
JOBS = {
    "loss": lambda: value_and_gradient(ciou_loss, PRED, TARGET, torch.arange(20) % 3, "mean"),
    "overlap": lambda: [box_overlap(PRED, TARGET)],
    "nms": lambda: cluster_nms(*SCENE, **RECIPE_NMS.keywords()),
}


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """CPU tensors take a GPU's route. `spoil` gets each Triton kernel's job and result. Returns the jobs launched."""

    def route(spoil=lambda job, result: result):
        launched, real, gpu = [], backends.kernel, backends.Gpu(torch.device("cpu"))

        def kernel(package, job):
            def run(*arguments):
                launched.append(job)
                return spoil(job, real("gpu", job)(*arguments))

            return run if package == "gpu" else real(package, job)

        monkeypatch.setattr(backends, "kernel", kernel)
        monkeypatch.setattr(backends, "choose", lambda job, *tensors: partial(gpu.run, job))
        return launched

    return route


def assert_same(found, right):
    for ours, theirs in zip(found, right, strict=True):
        assert_close(ours, theirs, 2e-5)


@interpreted
@pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")
@pytest.mark.parametrize("job", JOBS)
def test_sound_kernel_is_checked_once_and_leaves_the_random_state_alone(as_on_a_gpu, job):
    right, state, launched = JOBS[job](), torch.get_rng_state(), as_on_a_gpu()
    for _ in range(3):
        assert_same(JOBS[job](), right)
    assert launched == ["probe", *[job] * 4]
    assert torch.equal(torch.get_rng_state(), state)


@interpreted
@pytest.mark.filterwarnings("error::UserWarning", "ignore::RuntimeWarning")
def test_each_loss_is_checked_for_itself_and_passes_in_any_mode(as_on_a_gpu):
    launched = as_on_a_gpu()
    for kind, settings in VARIANTS:
        value_and_gradient(BoxLoss(kind, "mean", **settings), PRED, TARGET, torch.ones(20, 4))
    assert launched.count("loss") > len(VARIANTS) + len(KINDS)
    with torch.inference_mode(), torch.autocast("cpu"):
        box_loss("siou", PRED, TARGET)


def wrong_value(job, result):
    return result if job == "probe" else result + 0.01 if job == "overlap" else (result[0] * 1.01, *result[1:])


def wrong_gradient(job, result):
    return (result[0], result[1].flip(1), *result[2:]) if job == "loss" else result


def lost_box(job, result):
    return tuple(each[:-1] for each in result) if job == "nms" else result


def no_compiler(job, result):
    raise RuntimeError("Failed to find C compiler")


@interpreted
@pytest.mark.parametrize(
    ("spoil", "first"),
    [*((wrong_value, job) for job in JOBS), (wrong_gradient, "loss"), (lost_box, "nms"), (no_compiler, "loss")],
)
def test_kernel_that_fails_or_disagrees_gives_way_with_one_warning(as_on_a_gpu, spoil, first):
    right, launched = {job: run() for job, run in JOBS.items()}, as_on_a_gpu(spoil)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for job in (first, *JOBS):
            assert_same(JOBS[job](), right[job])
    (message,) = (str(each.message) for each in caught if each.category is UserWarning)
    assert "slower path" in message and ("C compiler" if spoil is no_compiler else f"{first} kernel dis") in message
    assert set(launched) <= {"probe", first} and len(launched) <= 2


@pytest.mark.skipif(not HAS_TRITON, reason="Triton is in the core environment")
def test_gpu_that_is_newer_than_triton_gets_the_slower_path_with_one_warning(tmp_path):
    printed = python(
        "-m", "tests.ops.compile_for_gpu", "190", "--use", TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path)
    )
    value, (warning,) = json.loads(printed)
    assert value == pytest.approx(0.478091) and "sm_190" in warning and "slower path" in warning


@pytest.fixture
def force(monkeypatch):
    def set_variable(name):
        monkeypatch.setenv("CIOU_BACKEND", name)
        backends.wanted.cache_clear()

    yield set_variable
    backends.wanted.cache_clear()


@pytest.mark.parametrize(
    ("name", "package"),
    [("", "cpu"), ("numba", "cpu"), ("Torch ", None), pytest.param("triton", "gpu", marks=interpreted)],
)
def test_variable_forces_a_back_end(force, name, package):
    force(name)
    for job in JOBS:
        right = backends.kernel(package, job) if package else getattr(backends.plain, job)
        assert backends.choose(job, PRED, TARGET) is right


def test_back_end_that_is_unknown_or_cannot_serve_is_refused(force):
    force("cuda")
    with refuses("CIOU_BACKEND is 'cuda'.*'triton' or 'torch'"):
        ciou_loss(PRED, TARGET)
    force("triton")
    with refuses("unset CIOU_BACKEND"):
        ciou_loss(PRED.double(), TARGET)


def test_private_call_that_torch_no_longer_has_costs_speed_only():
    program = """
import torch
del torch._C._len_torch_dispatch_stack, torch._C._are_functorch_transforms_active
from ciou_plugin import ciou_loss, cluster_nms
boxes = torch.tensor([[0.0, 0, 4, 2], [1, 0, 4, 3]])
print(ciou_loss(boxes[0], boxes[1]).item(), len(cluster_nms(boxes, torch.ones(2)).keep))
"""
    assert [float(each) for each in python("-c", program).split()] == pytest.approx([0.478091, 1])


class Operations(TorchDispatchMode):
    """Under it the losses take plain torch, as they do for many rows on a GPU with no Triton."""

    WAITS = ("_local_scalar_dense", "nonzero", "index", "masked_select", "equal")

    def __init__(self):
        super().__init__()
        self.all = self.launches = self.waits = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        name = operation.overloadpacket.__name__
        self.all += 1
        self.launches += not operation.is_view and name != "scalar_tensor"
        self.waits += name in self.WAITS
        return operation(*arguments, **(keywords or {}))


@pytest.mark.host("mmdet")
def test_plain_torch_runs_fewer_operations_than_mmdetections_ciou_and_never_waits_for_the_device():
    from mmdet.models.losses import CIoULoss

    from ciou_plugin.mmdet import CompleteIoULoss

    pred, target = pairs(40_000)
    weight = (torch.arange(40_000) % 100 == 0).float()[:, None].repeat(1, 4)

    def count(loss):
        step = partial(value_and_gradient, loss, pred, target, weight, avg_factor=400)
        step()  # ours looks at its first targets
        with Operations() as operations:
            step()
        return operations

    ours, theirs = count(CompleteIoULoss()), count(CIoULoss())
    assert 100 < ours.launches < theirs.launches and ours.all < theirs.all
    assert (ours.waits, theirs.waits) == (0, 1)
    assert count(CompleteIoULoss("wiou")).waits == 0
