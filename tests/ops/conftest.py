import importlib.util
import os
import warnings

import numpy as np
import pytest
import torch

from ciou_plugin.ops import backends
from tools.benchmarks.boxes import read_candidates

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.name == "test_chain_of_2000_meets_no_cap_on_iterations[triton]":  # 2,000 interpreted pairs of tiles
            item.add_marker(pytest.mark.slow)


@pytest.fixture(params=["numba", "torch", "triton"])
def device(request, monkeypatch):
    """Where to put tensors so that each back end in turn serves them. With no GPU, Triton's interpreter stands in."""
    if request.param == "torch":
        monkeypatch.setattr(backends, "choose", lambda job, *tensors: getattr(backends.plain, job))
    elif request.param == "triton" and torch.cuda.is_available():
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Triton fails")  # or the slower path would pass in its place
            yield "cuda"
        return
    elif request.param == "triton":
        if importlib.util.find_spec("triton") is None:
            pytest.skip("Triton is in the core environment")
        monkeypatch.setattr(backends, "choose", lambda job, *tensors: backends.kernel("gpu", job))
    with np.errstate(all="ignore"):  # the interpreter computes in NumPy, which warns of NaN in masked lanes
        yield "cpu"


@pytest.fixture(scope="session")
def candidates(data):
    return read_candidates(data)
