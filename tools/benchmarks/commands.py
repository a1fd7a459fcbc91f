"""The Python API and whole processes: start-up, testing, detecting and training. `ciou eval` is in the group `data`."""

from __future__ import annotations

import importlib.util
import json
import re
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import ciou_plugin as ciou
from ciou_plugin.data.pixels import read_pixels

from . import inputs
from .harness import Case, Command, Context, Phase

CONFIG = Path(__file__).parents[2] / "configs" / "mmdet" / "yolox_nano_ciou.py"
CIOU = sys.executable, "-m", "ciou_plugin"
FIRST_CALL = """import os, sys, time, torch
if sys.argv[1:]:
    os.environ["NUMBA_CACHE_DIR"] = os.path.join(sys.argv[1], str(os.getpid()))
boxes = torch.tensor([[0.0, 0, 4, 2], [1, 0, 4, 3]], requires_grad=True)
wall, cpu = time.perf_counter(), time.process_time()
import ciou_plugin
ciou_plugin.{}
print(time.perf_counter() - wall, time.process_time() - cpu)"""
INFERENCER = """import sys
from mmdet.apis import DetInferencer
config, checkpoint, images = sys.argv[1:]
DetInferencer(config, checkpoint, device="cpu")(images, out_dir="peer", no_save_vis=True, no_save_pred=False)"""
CALLS = {
    "ciou_loss": "ciou_loss(boxes, boxes.detach() + 1).sum().backward()",
    "cluster_nms": "cluster_nms(boxes, boxes[:, 2])",
}


class _Afresh(Command):
    """A command of ours that writes to `out`, and would refuse to write over an earlier turn's files."""

    def __call__(self) -> None:
        shutil.rmtree(Path(self.cwd or "", "out"), ignore_errors=True)
        super().__call__()


def _testing(context: Context, data: Path, host: Path) -> Iterator[Case]:
    """Both run our recipe on the same 250 images, and must find the same AP."""
    checkpoint, folder = data / inputs.CHECKPOINT, context.scratch / "test"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "coco").symlink_to(data / "coco")  # where the config looks
    ours = Command(*CIOU, "test", CONFIG, checkpoint, "--data", "data/coco", "--json", cwd=folder)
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


def _detecting(context: Context, data: Path) -> Iterator[Case]:
    """Both save their detections, and draw nothing."""
    checkpoint, images, folder = data / inputs.CHECKPOINT, data / "coco" / "val2017", context.scratch / "detect"
    folder.mkdir()
    for name, source in (("one image", min(images.iterdir())), ("250 images", images)):
        ours = _Afresh(*CIOU, "detect", CONFIG, checkpoint, source, "--out", "out/found.json", cwd=folder)
        peer = Command(sys.executable, "-c", INFERENCER, CONFIG, checkpoint, source, cwd=folder)
        yield Case(f"`ciou detect --out`, YOLOX-nano on {name}", ours, {"MMDetection's `DetInferencer`": peer})


def host_inference(checkpoint: Path, rgb: list[np.ndarray]) -> dict[str, Callable[[], object]]:
    """The peer for arrays. It runs our recipe, and gets its pipeline ready made, and the arrays in its own BGR."""
    from mmcv.transforms import Compose
    from mmdet.apis import inference_detector, init_detector

    model = init_detector(CONFIG, str(checkpoint), palette="coco", device="cpu")
    _, *steps = model.cfg.test_dataloader.dataset.pipeline
    pipeline = Compose([{"type": "mmdet.LoadImageFromNDArray"}, *steps])
    bgr = [each[..., ::-1].copy() for each in rgb]
    return {"`inference_detector`": lambda: inference_detector(model, bgr, pipeline)}


def one_by_one(detector: ciou.Detector, images: list[np.ndarray]) -> None:
    for image in images:
        detector.predict(image)


def _predicting(data: Path) -> Iterator[Case]:
    checkpoint, files = data / inputs.CHECKPOINT, sorted((data / "coco" / "val2017").iterdir())[:32]
    detector, rgb = ciou.load(CONFIG, checkpoint, device="cpu"), list(map(read_pixels, files))
    peer = host_inference(checkpoint, rgb)
    detector.predict(rgb)
    for name, ours, targets in (
        ("a list of arrays", lambda: detector.predict(rgb), dict.fromkeys(peer, 2)),
        ("one array at a time", lambda: one_by_one(detector, rgb), {}),
    ):
        yield Case(f"`predict`, YOLOX-nano on {name}", ours, peer, targets, items=len(files), turns=7)


def _training(context: Context, data: Path, host: Path) -> Iterator[Case]:
    """The host's script runs the config that our run leaves, and so reads annotations that are already checked."""
    folder = context.scratch / "train"
    folder.mkdir()
    short = "--cfg-options", "train_cfg.max_iters=50"
    ours = _Afresh(*CIOU, "train", "mmdet/small_ciou", "--data", data / "bccd", "--work-dir", "out", *short, cwd=folder)
    script = host / ".mim" / "tools" / "train.py"
    peer = Command(sys.executable, script, "out/resolved_config.py", "--work-dir", "peer", cwd=folder)
    yield Case("`ciou train`, 50 iterations of `small_ciou` on BCCD", ours, {"MMDetection's `tools/train.py`": peer})


def cases(context: Context) -> Iterator[Case]:
    yield Case("`ciou --help`", Command(*CIOU, "--help"), limit=0.5)
    for name, call in CALLS.items():
        script = sys.executable, "-c", FIRST_CALL.format(call)
        Command(*script)()  # fills the cache
        yield Case(f"First `{name}` after importing torch, warm cache", Phase(*script), limit=1)
        yield Case(f"First `{name}` after importing torch, empty cache", Phase(*script, context.scratch))
    host = importlib.util.find_spec("mmdet")
    if context.data is not None and host is not None and host.origin is not None:
        yield from _predicting(context.data)
        yield from _testing(context, context.data, Path(host.origin).parent)
        yield from _detecting(context, context.data)
        yield from _training(context, context.data, Path(host.origin).parent)
