"""Run `ciou adapt` on every config that ships with the installed MMDetection, and count the outcomes.

    python tools/run.py python tools/sweep.py [--every N] [--list]

Each written config is read back and checked. The exit status is 1 if any config crashes or is silently left as it was.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from ciou_plugin import load_config
from ciou_plugin.errors import UserError
from ciou_plugin.mmdet.config.reading import ZOO, settings
from ciou_plugin.progress import track

ADAPTED = {(True, True): "loss and NMS", (True, False): "loss only", (False, True): "NMS only"}
NOT_LOADED = "does not load, or has no model"
RESULTS = (*ADAPTED.values(), "refused", NOT_LOADED, "FAULT")
BOX_KEYS = {"loss_bbox", "loss_bbox_refine", "loss_iou", "loss_wh", "nms"}


class Outcome(NamedTuple):
    result: str
    counts: bool = False  # a COCO box or instance-mask config that has a box loss or an NMS
    detail: str = ""


def counts(stock: dict[str, Any]) -> bool:
    """Judged from the config's own words, not from what `adapt` makes of it."""
    scoring = {str(value) for key, value in stock.items() if key.startswith(("test_evaluator", "test_dataloader"))}
    is_coco = {"CocoMetric", "CocoDataset"} <= scoring and any("bbox" in text or "segm" in text for text in scoring)
    return is_coco and any(key.startswith("model.") and BOX_KEYS & set(key.split(".")) for key in stock)


def examine(path: Path, output: Path) -> Outcome:
    try:
        config = load_config(path)
    except UserError as error:
        return Outcome(NOT_LOADED, detail=str(error))
    stock = settings(config.cfg)
    try:
        adapted = config.adapted()
        adapted.save(output, force=True)
    except UserError as error:
        return Outcome("refused", counts(stock), str(error))
    read_back, lines = load_config(output), adapted.changes
    written = settings(read_back.cfg)  # which also spells out defaults of our loss and NMS
    if not all(written.get(key) == value for key, value in settings(adapted.cfg).items()) or (
        read_back.detector != adapted.detector
    ):
        return Outcome("FAULT", counts(stock), "the written config differs from the one adapted in memory")
    types = [value for key, value in written.items() if key.startswith("model.") and key.endswith(".type")]
    took = ("CompleteIoULoss" in types, "ClusterNMS" in types)
    reasons = [line for line in lines if "stays as it is" in line]
    if not any(took) or len(reasons) != took.count(False):
        return Outcome("FAULT", counts(stock), "a part was left as it was, with no reason given")
    return Outcome(ADAPTED[took], counts(stock), " ".join(reasons))


def sweep(every: int = 1) -> dict[str, Outcome]:
    paths, outcomes = sorted(ZOO.rglob("*.py"))[::every], {}
    with tempfile.TemporaryDirectory() as folder:
        for path in track(paths, "Adapting"):
            try:
                outcome = examine(path, Path(folder) / "adapted.py")
            except Exception as error:
                outcome = Outcome("FAULT", detail=repr(error)[:300])
            outcomes[path.relative_to(ZOO).as_posix()] = outcome
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth config")
    parser.add_argument("--list", action="store_true", help="print each config's outcome, not only the faults")
    args = parser.parse_args()
    if args.every < 1:
        parser.error("--every must be 1 or more")
    outcomes = sweep(args.every)
    for name, outcome in outcomes.items():
        if args.list or outcome.result == "FAULT":
            print(f"{name}: {outcome.result}. {outcome.detail}".rstrip())
    everything = Counter(outcome.result for outcome in outcomes.values())
    coco = Counter(outcome.result for outcome in outcomes.values() if outcome.counts)
    print(f"{'':32}{'all':>6}  COCO, with a box loss or an NMS")
    for result in RESULTS:
        print(f"{result:32}{everything[result]:6}{coco[result]:6}")
    print(f"{'total':32}{everything.total():6}{coco.total():6}")
    if coco:
        print(f"Adapted: {sum(coco[result] for result in ADAPTED.values()) / coco.total():.1%} of the second column.")
    sys.exit(1 if everything["FAULT"] else 0)


if __name__ == "__main__":
    main()
