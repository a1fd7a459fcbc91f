"""Whatever is wrong with Numba's cache, the losses and the bootstrap give their result."""

import shutil
from pathlib import Path

import pytest

import ciou_plugin
from tests.ops.helpers import python

# Each program prints a result, and how many kernels came from the cache.
LOSS = """
import torch
from ciou_plugin import box_overlap
from ciou_plugin.ops.backends.cpu.loss import _kernel_for, _overlap
value = box_overlap(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([[0.0, 0, 2, 1]]), "iou").item()
print(value, len(_kernel_for(_overlap, "iou").stats.cache_hits))
"""
SMALL = "from kernels import half; print(half(1), len(half.stats.cache_hits))"
# No file may grow past 200 bytes, which Python sees as an OSError, like a full disk.
NO_ROOM = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (200, 200))\n"
COMPILED, CACHED = "0.5 0\n", "0.5 1\n"


@pytest.fixture
def small(tmp_path):
    """Runs a kernel that compiles quickly, with its cache in `tmp_path`."""
    (tmp_path / "kernels.py").write_text(
        "from ciou_plugin.jit import cached_njit\n@cached_njit\ndef half(x):\n    return x / 2\n"
    )
    first = f"import sys; sys.path.append({str(tmp_path)!r})\n"
    return lambda before="": python("-B", "-c", first + before + SMALL, NUMBA_CACHE_DIR=str(tmp_path))


def test_empty_or_truncated_cache_file_is_replaced(small, tmp_path):
    assert small() == COMPILED
    for pattern, share in [("*.nbi", 0), ("*.nbi", 0.5), ("*.nbc", 0), ("*.nbc", 0.5)]:
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
        assert small() == COMPILED
    assert small() == CACHED


def test_kernel_runs_with_no_room_for_its_cache(small):
    assert [small(NO_ROOM), small(), small(NO_ROOM)] == [COMPILED, COMPILED, CACHED]


@pytest.fixture
def read_only_install(tmp_path):
    """A copy of the package in which no cache can be made, even by root: a file stands in each folder's place."""
    package = tmp_path / "ciou_plugin"
    shutil.copytree(Path(ciou_plugin.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(package.rglob("__init__.py")):
        (module.parent / "__pycache__").touch()
    return package


def at_home(package, home, program):
    return python("-c", program, cwd=package.parent, HOME=str(home), XDG_CACHE_HOME=str(home), NUMBA_CACHE_DIR=None)


def test_read_only_install_caches_in_the_users_folder_and_notices_a_change_in_the_geometry(read_only_install, tmp_path):
    assert [at_home(read_only_install, tmp_path / "home", LOSS) for _ in range(2)] == [COMPILED, CACHED]
    geometry = read_only_install / "ops" / "geometry" / "loss.py"
    geometry.write_text(geometry.read_text("utf-8").replace("return raised(iou", "return -raised(iou"), "utf-8")
    assert at_home(read_only_install, tmp_path / "home", LOSS) == "-0.5 0\n"


# One of two objects is found.
BOOTSTRAP = """
import numpy as np
from ciou_plugin.evaluation.matches import Matches
from ciou_plugin.evaluation.bootstrap import class_scores
one = np.ones(1, np.int16)
known = dict(starts=np.array([0, 1]), hits=1023 * one, objects=np.array([[2]]), max_dets=100)
matches = Matches(**{name: known.get(name, 0 * one) for name in Matches._fields})
print(class_scores(matches, np.ones((1, 1), np.int32))["AR100"].item())
"""


def test_kernels_run_where_no_folder_can_hold_a_cache(read_only_install):
    assert at_home(read_only_install, read_only_install / "errors.py", LOSS + BOOTSTRAP) == COMPILED + "0.5\n"


def test_everything_runs_with_numbas_compiler_switched_off():
    program = """
import torch
from ciou_plugin import box_overlap, cluster_nms, iou_loss
boxes = torch.tensor([[0.0, 0, 2, 2], [0, 0, 2, 1]])
keep = cluster_nms(boxes, torch.ones(2), iou_threshold=0.3).keep
print(iou_loss(*boxes).item(), box_overlap(boxes, boxes, "iou")[0, 1].item(), keep.tolist())
"""
    assert python("-c", program + BOOTSTRAP, NUMBA_DISABLE_JIT="1") == "0.5 0.5 [0]\n0.5\n"
