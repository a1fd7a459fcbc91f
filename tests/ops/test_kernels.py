"""Compiling, caching and loading the kernels."""

import importlib.util
import json
import re

import pytest
import torch

import ciou_plugin
from tests.ops import on_gpu
from tests.ops.helpers import assert_nms_matches_reference, python
from tools.benchmarks.boxes import crowd

needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is in the core environment")


def test_options_load_without_torch():
    modules = "ciou_plugin.ops.loss_table, ciou_plugin.ops.options"
    python("-c", f"import sys, {modules}; assert not {{'torch', 'numba'}} & set(sys.modules)")


def test_nms_runs_in_a_forked_data_loader_after_it_ran_in_the_parent():
    scenes = [crowd(30, seed=seed) for seed in range(2)]
    right = [ciou_plugin.cluster_nms(*scene).keep.tolist() for scene in scenes]
    loader = torch.utils.data.DataLoader(
        scenes,
        batch_size=None,
        collate_fn=lambda scene: ciou_plugin.cluster_nms(*scene).keep.tolist(),
        num_workers=1,
        multiprocessing_context="fork",
        timeout=120,
    )
    assert list(loader) == right


@needs_triton
@pytest.mark.parametrize("device", ["triton"], indirect=True)
@pytest.mark.parametrize("counting_up_to", [0, 8192])
def test_both_of_tritons_sorts_give_the_same_result(device, monkeypatch, counting_up_to):
    monkeypatch.setattr("ciou_plugin.ops.backends.gpu.nms.COUNTING_UP_TO", counting_up_to)
    boxes, scores, labels = crowd(300, labels=30)
    assert_nms_matches_reference(device, (boxes, scores.round(decimals=1), labels))


@needs_triton
@pytest.mark.parametrize("architecture", [pytest.param("80", marks=pytest.mark.slow), "90"])
def test_triton_kernels_compile_for_real_gpus_with_exact_division(architecture, tmp_path):
    built = json.loads(
        python("-m", "tests.ops.compile_for_gpu", architecture, TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path))
    )
    assert {kernel["name"] for kernel in built} == {"_loss", "_overlap", "_order_by_counting", "_nms"}
    for kernel in built:
        assert kernel["bytes"] > 0 and f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["name"] == "_order_by_counting" or "div.rn.f32" in kernel["ptx"]
        # A fused multiply-add rounds differently from the CPU, so the compiler may make none. CUDA's log2 has some
        # written into its polynomial, which is an approximation anyway, as the CPU's is.
        written = len(re.findall(r"call float @llvm\.(?:nvvm\.)?fma", kernel["llir"]))
        assert len(re.findall(r"\bfma\.\S*f32", kernel["ptx"])) <= written and "math.fma" not in kernel["ttir"]
        assert bool(written) == ("math.log2" in kernel["ttir"])


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu():
    on_gpu.test_large_scenes_give_the_cpus_result_every_time("cuda")
    on_gpu.test_loss_never_waits_for_the_device_and_nms_waits_once("cuda")
