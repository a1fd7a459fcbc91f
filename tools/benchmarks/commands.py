"""Whole processes: start-up, and testing a checkpoint. `ciou eval` is in the group `data`."""

from __future__ import annotations

import importlib.util
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from . import inputs
from .harness import Case, Command, Context, Phase

CONFIG = Path(__file__).parents[2] / "configs" / "mmdet" / "yolox_nano_ciou.py"
FIRST_CALL = """import os, sys, time, torch
if sys.argv[1:]:
    os.environ["NUMBA_CACHE_DIR"] = os.path.join(sys.argv[1], str(os.getpid()))
boxes = torch.tensor([[0.0, 0, 4, 2], [1, 0, 4, 3]], requires_grad=True)
wall, cpu = time.perf_counter(), time.process_time()
import ciou_plugin
ciou_plugin.{}
print(time.perf_counter() - wall, time.process_time() - cpu)"""
CALLS = {
    "ciou_loss": "ciou_loss(boxes, boxes.detach() + 1).sum().backward()",
    "cluster_nms": "cluster_nms(boxes, boxes[:, 2])",
}


def _testing(context: Context, data: Path, host: Path) -> Iterator[Case]:
    """Both run our recipe on the same 250 images, and must find the same AP."""
    checkpoint, folder = data / inputs.CHECKPOINT, context.scratch / "test"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "coco").symlink_to(data / "coco")  # where the config looks
    ours = Command(
        sys.executable, "-m", "ciou_plugin", "test", CONFIG, checkpoint, "--data", "data/coco", "--json", cwd=folder
    )
    peer = Command(
        sys.executable, host / ".mim" / "tools" / "test.py", CONFIG, checkpoint, "--work-dir", "peer", cwd=folder
    )
    name = "MMDetection's `tools/test.py`"
    yield Case("`ciou test`, YOLOX-nano on 250 images", ours, {name: peer}, {name: 1.5})
    if peer.output:  # the case was chosen, and has run
        found, expected = (
            json.loads(ours.output)["bbox"]["AP"],
            float(re.findall(r"bbox_mAP: ([\d.]+)", peer.output)[-1]),
        )
        if abs(found - expected) > 0.001:  # the host rounds to this
            raise RuntimeError(f"`ciou test` found AP {found}, and MMDetection {expected}.")


def cases(context: Context) -> Iterator[Case]:
    yield Case("`ciou --help`", Command(sys.executable, "-m", "ciou_plugin", "--help"), limit=0.5)
    for name, call in CALLS.items():
        script = sys.executable, "-c", FIRST_CALL.format(call)
        Command(*script)()  # fills the cache
        yield Case(f"First `{name}` after importing torch, warm cache", Phase(*script), limit=1)
        yield Case(f"First `{name}` after importing torch, empty cache", Phase(*script, context.scratch))
    host = importlib.util.find_spec("mmdet")
    if context.data is not None and host is not None and host.origin is not None:
        yield from _testing(context, context.data, Path(host.origin).parent)
