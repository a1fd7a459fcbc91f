"""The benchmark's command line."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import os
import platform
import re
import sys
import tempfile
from contextlib import redirect_stdout, suppress
from pathlib import Path

import torch

import ciou_plugin  # noqa: F401  (sets OpenCV's variable before a host imports OpenCV)

from . import harness, report

# Each group's heading, and the packages without which it is left out.
GROUPS = {
    "losses": ("Losses, with the backward pass", ["torchvision"]),
    "nms": ("NMS", ["torchvision"]),
    "in_mmdet": ("Through MMDetection", ["mmdet"]),
    "in_detectron2": ("Through Detectron2", ["detectron2"]),
    "export": ("The exported model", ["mmdet", "onnx", "onnxruntime"]),
    "detect": ("Tiles and video", ["mmdet", "av", "sahi"]),
    "commands": ("Commands and start-up", ["typer"]),
    "data": ("Evaluation and data sets", ["pycocotools", "hotcoco"]),
}


def _machine(device: str) -> str:
    if device != "cpu":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    name = platform.machine()
    with suppress(OSError, IndexError):
        name = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    return f"{name}, {os.cpu_count()} cores, torch {torch.__version__} with {torch.get_num_threads()} thread(s)"


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Time each feature beside its peers, and print a Markdown table.")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}; by default all")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("CIOU_TEST_DATA") or None,
        help="the real test data; by default $CIOU_TEST_DATA",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="only the cases whose name holds this")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"], help="cuda is for losses and nms")
    parser.add_argument("--clock", default="wall", choices=["wall", "cpu"], help="cpu suits a busy machine")
    parser.add_argument("--plot", type=Path, default=Path("work_dirs/benchmark.png"), help="default: %(default)s")
    args = parser.parse_args(argv)
    offered = list(GROUPS) if args.device == "cpu" else ["losses", "nms"]
    if unknown := [group for group in args.groups if group not in offered]:
        parser.error(f"there is no group {unknown[0]!r} on {args.device}: choose from {', '.join(offered)}")
    if args.device == "cuda" and (args.clock == "cpu" or not torch.cuda.is_available()):
        parser.error("--device cuda needs a GPU that torch can see, and the wall clock")
    if args.data is not None and not (args.data / "yolox_nano" / "candidates.npz").is_file():
        parser.error(f"{args.data} is not the folder of real test data: it has no yolox_nano/candidates.npz")
    args.groups = args.groups or offered
    return args


def main(argv: list[str] | None = None) -> None:
    args, table = _arguments(argv), sys.stdout
    clock = harness.wall_clock if args.clock == "wall" else harness.cpu_clock
    title = f"{_machine(args.device)}; median {'wall' if args.clock == 'wall' else 'CPU'} time"
    print(f"{title}.")
    speed_ups = []
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(sys.stderr):  # hosts and peers print too
        context = harness.Context(args.data and args.data.resolve(), Path(scratch), args.device)
        for group in args.groups:
            heading, needs = GROUPS[group]
            if missing := [name for name in needs if importlib.util.find_spec(name) is None]:
                print(f"Left out the group {group}: {missing[0]} is not installed.")
                continue
            print(f"\n### {heading}\n\n{report.HEADER}", file=table)
            for case in importlib.import_module(f".{group}", __package__).cases(context):
                if args.only not in case.name:
                    continue
                ours, *others = timings = harness.measure(case, clock, args.device)
                print(*report.rows(case, timings), sep="\n", file=table, flush=True)
                times = zip((each.seconds for each in others), case.peers, strict=True)
                if rivals := [(seconds, name) for seconds, name in times if not name.startswith("our")]:
                    seconds, peer = min(rivals)
                    speed_ups.append((case.name, peer, seconds / ours.seconds))
    if speed_ups and importlib.util.find_spec("matplotlib"):
        report.plot(speed_ups, title, args.plot)
        print(f"Drew {args.plot}.", file=sys.stderr)
