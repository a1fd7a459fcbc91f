"""Print an exported file's AP in each runtime, as JSON.

python tools/run.py --env core python -m tools.runtimes MODEL.onnx --data DIR [--in opencv openvino]
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import ciou_plugin as ciou
from tools.runtimes import RUNTIMES


def box_ap(model: Path, data: Path, runtime: str) -> float:
    """By `ciou.evaluate`, with the runtime in the place of ONNX Runtime's session."""
    detector = ciou.load(model)
    with RUNTIMES[runtime](model) as run, TemporaryDirectory() as scratch:
        detector.predictor.model = SimpleNamespace(run=lambda _, feed: run(*feed.values()))
        return ciou.evaluate(detector, data, work_dir=scratch)["bbox"]["AP"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--in", dest="runtimes", nargs="+", choices=RUNTIMES, default=RUNTIMES)
    asked = parser.parse_args()
    print(json.dumps({runtime: box_ap(asked.model, asked.data, runtime) for runtime in asked.runtimes}))


if __name__ == "__main__":
    main()
