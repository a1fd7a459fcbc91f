"""Compile the Triton kernels down to machine code, with no GPU, and print what was built as JSON.

    python -m tests.ops.compile_for_gpu 90

The real launchers run on CPU tensors, so each kernel is compiled for the arguments that it really gets.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from ciou_plugin.ops.backends.gpu import compiling, loss, nms, overlap, sorting
from ciou_plugin.ops.options import CIOU, DIOU, GIOU, IOU, RECIPE_NMS, NMSOptions


def compile_for(architecture):
    target = GPUTarget("cuda", architecture, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: architecture, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    built = []

    def build(kernel, programs, *arguments):
        code = kernel.warmup(*arguments, grid=(programs,), **compiling.OPTIONS).asm
        built.append({"name": kernel.__name__, "bytes": len(code["cubin"]), "ptx": code["ptx"]})

    loss.launch = nms.launch = overlap.launch = sorting.launch = build
    boxes, column, labels = torch.zeros(600, 4), torch.zeros(600), torch.zeros(600, dtype=torch.int64)
    loss.loss(boxes, boxes, boxes, CIOU, 0.5, 1.0, True, True)
    loss.loss(boxes, boxes, column, GIOU, 0.5, 1.0, False, True)
    loss.loss(boxes, boxes, None, IOU, 0.5, 1.0, False, False)
    overlap.overlap(boxes, boxes, DIOU)
    nms.nms(boxes, column, labels, RECIPE_NMS)
    nms.nms(boxes, column, None, NMSOptions())
    nms.nms(boxes, column, labels, NMSOptions(criterion="iou", decay="overlap"))
    return built


if __name__ == "__main__":
    print(json.dumps(compile_for(int(sys.argv[1]))))
