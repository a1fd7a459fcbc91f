"""Compile the Triton kernels down to machine code, with no GPU, and print what was built as JSON.

    python -m tests.ops.compile_for_gpu 90

The real launchers run on CPU tensors, so each kernel is compiled for the arguments that it really gets. With
`--use` it calls the loss as a user of that GPU would, and prints the value and the warnings.
"""

import json
import sys
import warnings
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ciou_plugin import ciou_loss
from ciou_plugin.ops import backends
from ciou_plugin.ops.backends.gpu import compiling, loss, nms
from ciou_plugin.ops.loss_table import KINDS, check_settings
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions


def pretend(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )


def use():
    gpu = backends.Gpu(torch.device("cpu"))
    backends.choose = lambda job, *tensors: partial(gpu.run, job)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        for _ in range(2):
            value = ciou_loss(torch.tensor([[0.0, 0, 4, 2]]), torch.tensor([[1.0, 0, 4, 3]]), reduction="sum")
    return value.item(), [str(each.message) for each in caught if each.category is UserWarning]


def compile_all():
    built = []

    def build(kernel, programs, *arguments):
        code = kernel.warmup(*arguments, grid=(programs,), **compiling.OPTIONS).asm
        stages = {stage: code[stage] for stage in ("ttir", "llir", "ptx")}
        built.append({"name": kernel.__name__, "bytes": len(code["cubin"]), **stages})

    loss.launch = nms.launch = build
    boxes, column, labels = torch.zeros(600, 4), torch.zeros(600), torch.zeros(600, dtype=torch.int64)
    for kind in KINDS:
        loss.loss(boxes, boxes, boxes, (kind, check_settings(kind), 0.5 if kind == "wiou" else None, 1.0, True), True)
    loss.loss(boxes, boxes, column, ("ciou", check_settings("ciou", power=3), None, 1.0, False), True)
    loss.loss(boxes, boxes, None, ("iou", check_settings("iou"), None, 1.0, False), False)
    loss.overlap(boxes, boxes, "diou", check_settings("diou"))
    nms.nms(boxes, column, labels, RECIPE_NMS)
    nms.nms(boxes, column, None, NMSOptions())
    nms.nms(boxes, column, labels, NMSOptions(criterion="iou", decay="overlap"))
    return built


if __name__ == "__main__":
    pretend(int(sys.argv[1]))
    print(json.dumps(use() if "--use" in sys.argv else compile_all()))
