"""Test the Triton kernels on a real GPU, then time them. Needs only torch, torchvision, Triton and Numba.

python -m tests.ops.on_gpu [the options of tools/benchmark.py]
"""

import subprocess
import sys
import warnings
from pathlib import Path

import torch

from ciou_plugin import ciou_loss, cluster_nms
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends.selfcheck import OLDEST_TRITON
from tests.ops import test_loss_contract, test_nms_contract
from tests.ops.helpers import assert_close, value_and_gradient
from tools.benchmarks.boxes import crowd, pairs


def test_large_scenes_give_the_cpus_result_every_time(device):
    """More tiles than a GPU runs at once. The interpreter, which runs programs one by one, cannot show a race."""
    for count, labels, extent in ((8000, 1, 300), (200_000, 5, 8000)):
        scene = crowd(count, labels, extent=extent)
        for options in ({}, {"decay": "distance", "merge_threshold": 0.8, "min_score": 0}):
            right = cluster_nms(*scene, **options)
            first, *again = (cluster_nms(*(each.to(device) for each in scene), **options) for _ in range(3))
            assert all(all(map(torch.equal, first, each)) for each in again)
            for found, expected in zip(first, right, strict=True):
                assert_close(found[first.keep.argsort()], expected[right.keep.argsort()], 1e-4)


def test_loss_never_waits_for_the_device_and_nms_waits_once(device):
    rows, scene = [each.to(device) for each in pairs(5000)], [each.to(device) for each in crowd(500)]
    for call, waits in [
        (lambda: value_and_gradient(ciou_loss, *rows, reduction="mean"), 0),
        (lambda: cluster_nms(*scene, decay="distance", merge_threshold=0.8), 1),
    ]:
        call()  # the first use checks the kernel
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            call()
            torch.cuda.set_sync_debug_mode("default")
        assert sum("called a synchronizing" in str(each.message) for each in caught) == waits


def main():
    if not (torch.cuda.is_available() and backends.gpu_for(torch.empty(0, device="cuda").device).has_triton):
        sys.exit(f"This needs a GPU of compute capability 8.0 or more, and Triton {OLDEST_TRITON} or later.")
    warnings.filterwarnings("error", "Triton fails")  # or the slower path would pass in its place
    for name, test in {**vars(test_loss_contract), **vars(test_nms_contract), **globals()}.items():
        if name.startswith("test_") and callable(test):
            test("cuda")
            print("passed", name, file=sys.stderr)
    benchmark = Path(__file__).parents[2] / "tools" / "benchmark.py"
    sys.exit(subprocess.call([sys.executable, benchmark, "--device", "cuda", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
