"""The benchmark reports what it measures. No test here depends on a speed."""

import importlib
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image


@pytest.fixture
def tool(monkeypatch):
    """Import a module of the benchmark, as its script does."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools")
    return lambda name: importlib.import_module(f"benchmarks.{name}")


def test_contenders_take_turns_and_each_gets_its_own_time_for_one_item(tool):
    harness, calls = tool("harness"), []
    case = harness.Case("job", lambda: calls.append(0.1), {"peer": lambda: calls.append(0.3)}, items=10)
    timings = harness.measure(case, lambda: sum(calls), "cpu")
    assert [timing.seconds for timing in timings] == pytest.approx([0.01, 0.03])
    assert calls[:8] == [0.1, 0.3] * 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_that_of_the_call(tool):
    harness = tool("harness")
    case = harness.Case("job", lambda: None, {"peer": lambda: torch.ones(10_000_000).sum()})
    ours, peer = harness.measure(case, harness.cpu_clock, "cpu")
    assert ours.peak_bytes < 5e6 and 35e6 < peer.peak_bytes < 60e6


def test_table_shows_lost_races_and_missed_targets(tool):
    harness = tool("harness")
    case = harness.Case("job", print, {"slow": print, "fast": print}, {"slow": 8, "fast": 1})
    timings = [harness.Timing(0.002, 3_000_000), harness.Timing(2.5, 10), harness.Timing(0.0005, None)]
    assert list(tool("report").rows(case, timings)) == [
        "| job | 2.00 ms | 3 MB | slow | 2.50 s | <1 MB | 1,250× | 8×: met |",
        "| | | | fast | 500 µs |  | 0.250× | 1×: **missed** |",
    ]


def test_race_that_goes_both_ways_is_neither_met_nor_missed(tool):
    harness = tool("harness")
    case, ours = harness.Case("job", print, {"peer": print}, {"peer": 1}), harness.Timing(1, None, [1] * 20)
    for faster_turns, verdict in ((12, "within noise"), (17, "**missed**")):
        peer = harness.Timing(0.99, None, [0.99] * faster_turns + [1.01] * (20 - faster_turns))
        assert next(tool("report").rows(case, [ours, peer])).endswith(f"1×: {verdict} |")


def test_command_that_fails_is_not_timed(tool):
    with pytest.raises(RuntimeError, match="out of order"):
        tool("harness").Command(sys.executable, "-c", "raise SystemExit('out of order')")()


@pytest.mark.host("mmdet")  # beside lsnms instead, most of the time would go to compiling that
def test_chosen_case_is_printed_and_drawn(tool, capsys, tmp_path):
    tool("main").main(["nms", "--only", "NMS, 10 boxes", "--plot", str(tmp_path / "plot.png")])
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines() if line.startswith("|")][2:]
    assert [row[4].strip() for row in rows] == ["torchvision", "mmcv", "matrix iteration"]
    assert Image.open(tmp_path / "plot.png").width > 0
