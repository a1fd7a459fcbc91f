"""What a search of NMS settings found: in words, in tables, as JSON and as a plot."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ciou_plugin.experiments.tune.search import Search, is_plain
from ciou_plugin.files import replacing
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.reporting import plots
from ciou_plugin.reporting.tables import DIFFERENCE_COLUMNS, Table, difference_cells, in_words, points

TITLES = {
    "stock": "stock NMS",
    "plain": "tuned plain NMS",
    "tuned": "tuned Cluster-NMS",
}


def _question(after: str, before: str) -> str:
    return f"{TITLES[after]} against {TITLES[before]}"


def in_force(options: NMSOptions | None) -> dict[str, Any]:
    """The settings that bear on the result."""
    if options is None:
        return {}
    names = ["criterion", "iou_threshold"]
    names += ["beta"] * (options.criterion != "iou") + ["decay", "sigma"] * (options.decay is not None)
    names += ["merge_threshold"] * (options.merge_threshold is not None)
    return {name: getattr(options, name) for name in names}


def verdict(found: Search) -> str:
    stock, plain = (in_words(found.gains["tuned", other]["AP"], "box AP") for other in ("stock", "plain"))
    return f"On held-out images, against stock NMS: {stock}.\nAgainst tuned plain NMS: {plain}."


def settings_table(found: Search) -> Table:
    metrics = ("AP", "AP75", "AR100")
    rows = [
        [
            TITLES[name],
            " ".join(f"{key}={value}" for key, value in in_force(found.settings.get(name)).items()),
            *(points(scores.summary[metric]) for metric in metrics),
        ]
        for name, scores in found.scores.items()
    ]
    return Table(
        f"On all images, after trying {len(found.tried)} settings", ["NMS", "Settings", *metrics], rows, "llrrr"
    )


def gains_table(found: Search) -> Table:
    rows = [
        [_question(*pair) if metric == "AP" else "", metric, *difference_cells(difference)]
        for pair, differences in found.gains.items()
        for metric, difference in differences.items()
    ]
    return Table("On held-out images", ["Comparison", "Metric", *DIFFERENCE_COLUMNS], rows, "llrrl", grouped=True)


def as_json(found: Search) -> dict[str, Any]:
    return {
        "bbox": found.scores["tuned"].summary,
        "nms": in_force(found.settings["tuned"]),
        "settings_tried": len(found.tried),
        "all_images": {
            name: {"nms": in_force(found.settings.get(name)), "bbox": scores.summary}
            for name, scores in found.scores.items()
        },
        "held_out": {
            f"{after}_against_{before}": {metric: each and asdict(each) for metric, each in differences.items()}
            for (after, before), differences in found.gains.items()
        },
        "tried": [{"nms": in_force(options), "AP": ap} for options, ap in found.tried.items()],
    }


def _family(options: NMSOptions) -> str:
    parts = ["decay"] * (options.decay is not None) + ["merge"] * (options.merge_threshold is not None)
    return "plain NMS" if is_plain(options) else " and ".join(parts) or "DIoU or CIoU criterion"


def plot(found: Search, path: Path) -> None:
    best: dict[str, dict[float, float]] = {}
    for options, ap in found.tried.items():
        curve = best.setdefault(_family(options), {})
        curve[options.iou_threshold] = max(curve.get(options.iou_threshold, 0), 100 * ap)
    with plots.styled(), replacing(path) as draft:
        figure = Figure((2 * plots.WIDTH, 3.4), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        for colour, (family, curve) in zip(plots.COLOURS, best.items(), strict=False):
            left.plot(*zip(*sorted(curve.items()), strict=True), ".-", color=colour, label=family)
        stock = 100 * (found.scores["stock"].summary["AP"] or 0)
        left.axhline(stock, color="black", linestyle=":", linewidth=1, label=TITLES["stock"])
        top, bottom = max(100 * max(found.tried.values()), stock), 100 * min(found.tried.values())
        span = max(min(top - bottom, 3 * (top - stock) + 1), 0.1)  # poor thresholds run off the foot
        left.set(xlabel="iou_threshold", ylabel="Box AP", ylim=(top - 1.05 * span, top + 0.05 * span))
        left.set_title("The best setting of each kind, on all images")
        left.grid(alpha=0.25)
        left.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)
        rows = [(_question(*pair), gain) for pair, gains in found.gains.items() if (gain := gains["AP"])]
        plots.draw_intervals(right, rows, "box AP, with 95% interval")
        right.set_title("On held-out images")
        figure.savefig(draft, format="png", dpi=130)
