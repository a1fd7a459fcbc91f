"""Compiling, caching and loading the kernels."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ciou_plugin
from tests.ops import on_gpu
from tests.ops.helpers import assert_nms_matches_reference
from tools.benchmarks.boxes import crowd

ROOT = Path(__file__).parents[2]
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="Triton is in the core environment")
# Prints an IoU, and how many kernels came from the cache.
PROBE = """
import torch
from ciou_plugin import box_overlap
from ciou_plugin.ops.backends.cpu.overlap import _overlap
value = box_overlap(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 1]]), "iou").item()
print(value, len(_overlap.stats.cache_hits))
"""


def python(*arguments, cwd=ROOT, **variables):
    environment = {name: value for name, value in {**os.environ, **variables}.items() if value is not None}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def read_only_install(tmp_path):
    """A copy of the package in which no cache can be made, even by root: a file stands in the folder's place."""
    package = tmp_path / "ciou_plugin"
    shutil.copytree(Path(ciou_plugin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "ops" / "cpu" / "__pycache__").touch()
    return package


def test_read_only_install_caches_in_the_users_folder_and_notices_a_change_in_the_geometry(read_only_install, tmp_path):
    def probe():
        home = str(tmp_path / "home")
        return python("-c", PROBE, cwd=tmp_path, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=None).split()

    assert probe() == ["0.5", "0"]
    assert probe() == ["0.5", "1"]
    geometry = read_only_install / "ops" / "geometry" / "losses.py"
    geometry.write_text(geometry.read_text("utf-8").replace("return iou - penalty", "return -iou - penalty"), "utf-8")
    assert probe() == ["-0.5", "0"]


def test_kernels_run_where_no_folder_can_hold_a_cache(read_only_install, tmp_path):
    home = str(read_only_install / "errors.py")
    assert python("-c", PROBE, cwd=tmp_path, HOME=home, XDG_CACHE_HOME=home, NUMBA_CACHE_DIR=None).split() == [
        "0.5",
        "0",
    ]


def test_options_load_without_torch():
    python("-c", "import sys, ciou_plugin.ops.options; assert not {'torch', 'numba'} & set(sys.modules)")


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
    monkeypatch.setattr("ciou_plugin.ops.backends.gpu.sorting.COUNTING_UP_TO", counting_up_to)
    boxes, scores, labels = crowd(300, labels=30)
    assert_nms_matches_reference(device, (boxes, scores.round(decimals=1), labels))


@needs_triton
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_triton_kernels_compile_for_real_gpus_with_exact_division(architecture, tmp_path):
    built = json.loads(
        python("-m", "tests.ops.compile_for_gpu", architecture, TRITON_INTERPRET=None, TRITON_CACHE_DIR=str(tmp_path))
    )
    assert {kernel["name"] for kernel in built} == {"_loss", "_overlap", "_order_by_counting", "_nms"}
    for kernel in built:
        assert kernel["bytes"] > 0 and f".target sm_{architecture}" in kernel["ptx"]
        assert kernel["name"] == "_order_by_counting" or "div.rn.f32" in kernel["ptx"]
        assert "fma.rn.f32" not in kernel["ptx"] or kernel["name"] == "_nms"  # whose log2 is a library's


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_on_a_real_gpu():
    on_gpu.test_large_scenes_give_the_cpus_result_every_time("cuda")
    on_gpu.test_loss_never_waits_for_the_device_and_nms_waits_once("cuda")
