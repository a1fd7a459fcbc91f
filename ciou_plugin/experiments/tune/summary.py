"""What a search of NMS settings found: in words, in tables, as JSON and as a plot."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from ciou_plugin.evaluation.interval import Difference
from ciou_plugin.evaluation.metrics import Scores
from ciou_plugin.experiments.tune.replay import Setting, SoftNms
from ciou_plugin.experiments.tune.search import COUNT_ERROR, F1, Search, is_plain
from ciou_plugin.files import replacing
from ciou_plugin.hosts.config import Config
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.reporting import plots
from ciou_plugin.reporting.tables import DIFFERENCE_COLUMNS, Table, difference_cells, in_words, points

TITLES = {
    "stock": "stock NMS",
    "plain": "tuned plain NMS",
    "soft": "best Soft-NMS",
    "default": "default Cluster-NMS",
    "tuned": "tuned Cluster-NMS",
}
AIMS = {"ap": ("AP", "box AP"), "f1": (F1, "F1"), "count": (COUNT_ERROR, "count error")}  # its key, and in words


@dataclass(frozen=True)
class Tuning:
    found: Search
    written: str  # the row whose setting the config holds
    nms: NMSOptions  # as the config holds it
    scores: Scores  # what the config gives on all images
    mask_ap: dict[str, float]  # of the rows that were scored for it
    config: Config  # as it is saved
    plot: Path


def _question(after: str, before: str) -> str:
    return f"{TITLES[after]} against {TITLES[before]}"


def in_force(setting: Setting | None) -> dict[str, Any]:
    if isinstance(setting, NMSOptions):
        return {"criterion": setting.criterion, "iou_threshold": setting.iou_threshold, **setting.changed()}
    return setting.changed() if setting else {}


def _shown(gain: Difference | None, key: str) -> Difference | None:
    """Tables and plots show fractions in percent, and a count error is in objects."""
    if gain is None or key != COUNT_ERROR:
        return gain
    return replace(gain, mean=gain.mean / 100, low=gain.low / 100, high=gain.high / 100)


def verdict(tuning: Tuning) -> str:
    found, (key, aim) = tuning.found, AIMS[tuning.found.metric]
    lines = [
        f"On held-out images, against {TITLES[before]}: {in_words(_shown(gains[key], key), aim)}."
        for (after, before), gains in found.gains.items()
        if after == tuning.written
    ]
    if tuning.mask_ap:
        scored = ", ".join(f"{points(ap)} with {TITLES[row]}" for row, ap in tuning.mask_ap.items())
        fallback = "" if tuning.written == "tuned" else f" So the config holds the {TITLES[tuning.written]}."
        lines.append(f"Mask AP on all images{'' if found.metric == 'ap' else ', before the cut'}: {scored}.{fallback}")
    if found.metric != "ap":
        lines.append(f"The config cuts its detections at the score {tuning.nms.min_score:g}, as min_score.")
    return "\n".join(lines)


def settings_in_words(found: Search) -> str:
    rows = ((name, in_force(found.settings[name])) for name in found.scores if name in found.settings)
    return "\n".join(
        f"{TITLES[name]}: {' '.join(f'{key}={value}' for key, value in row.items())}" for name, row in rows
    )


def scores_table(found: Search) -> Table:
    """AP and AR are those of all detections. F1 and count error are at the score shown."""
    metrics = ("AP", "AP75", f"AR{found.scores['stock'].max_dets}")
    rows = []
    for name, scores in found.scores.items():
        at = scores.operating_point
        operating = f"{at.score_threshold:g}", points(at.f1), f"{at.count_error:.2f}"
        rows.append([TITLES[name], *(points(scores.summary[metric]) for metric in metrics), *operating])
    header = ["NMS", *metrics, "Cut at", F1, "Count err."]
    return Table(f"On all images, after trying {len(found.tried)} settings", header, rows, "lrrrrrr")


def gains_table(found: Search) -> Table:
    rows = [
        ["" if position else _question(*pair), key, *difference_cells(_shown(gain, key))]
        for pair, gains in found.gains.items()
        for position, (key, gain) in enumerate(gains.items())
    ]
    return Table("On held-out images", ["Comparison", "Metric", *DIFFERENCE_COLUMNS], rows, "llrrl", grouped=True)


def as_json(tuning: Tuning) -> dict[str, Any]:
    def row(setting: Setting | None, scores: Scores) -> dict[str, Any]:
        return {
            "nms": in_force(setting),
            "bbox": scores.summary,
            "operating_point": {"bbox": asdict(scores.operating_point)},
        }

    found = tuning.found
    return {
        "config": str(tuning.config),
        "plot": str(tuning.plot),
        "metric": found.metric,
        "written": tuning.written,
        **row(tuning.nms, tuning.scores),
        "mask_ap": tuning.mask_ap,
        "settings_tried": len(found.tried),
        "all_images": {name: row(found.settings.get(name), scores) for name, scores in found.scores.items()},
        "held_out": {
            f"{after}_against_{before}": {key: gain and asdict(gain) for key, gain in gains.items()}
            for (after, before), gains in found.gains.items()
        },
        "tried": [{"nms": in_force(each), AIMS[found.metric][0]: value} for each, value in found.tried.items()],
    }


def _family(options: NMSOptions) -> str:
    parts = ["decay"] * (options.decay is not None) + ["merge"] * (options.merge_threshold is not None)
    return "plain NMS" if is_plain(options) else " and ".join(parts) or "DIoU or CIoU criterion"


def plot(found: Search, path: Path) -> None:
    key, aim = AIMS[found.metric]
    scale, better = (1, min) if key == COUNT_ERROR else (100, max)
    best: dict[str, dict[float, float]] = {}
    for setting, value in found.tried.items():
        if not isinstance(setting, SoftNms):
            curve = best.setdefault(_family(setting), {})
            curve[setting.iou_threshold] = better(curve.get(setting.iou_threshold, scale * value), scale * value)
    with plots.styled(), replacing(path) as draft:
        figure = Figure((2 * plots.WIDTH, 4), layout="constrained")
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        for colour, (family, curve) in zip(plots.COLOURS, best.items(), strict=False):
            left.plot(*zip(*sorted(curve.items()), strict=True), ".-", color=colour, label=family)
        levels = {row: scale * _value(found.scores[row], key) for row in ("stock", "soft") if row in found.scores}
        for (row, level), dashes in zip(levels.items(), (":", "--"), strict=False):
            left.axhline(level, color="black", linestyle=dashes, linewidth=1, label=TITLES[row])
        values = [*levels.values(), *(value for curve in best.values() for value in curve.values())]
        top = better(values)
        span = max(min(max(values) - min(values), 3 * abs(top - levels["stock"]) + 1), 0.1)  # poor settings run off
        limits = (top - 0.05 * span, top + 1.05 * span) if better is min else (top - 1.05 * span, top + 0.05 * span)
        left.set(xlabel="iou_threshold", ylabel=aim[0].upper() + aim[1:], ylim=limits)
        left.set_title("The best setting of each sort, on all images")
        left.grid(alpha=0.25)
        left.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)
        rows = [(_question(*pair), gain) for pair, gains in found.gains.items() if (gain := _shown(gains[key], key))]
        plots.draw_intervals(right, rows, aim)
        right.set_title("Held out, with 95% intervals")
        figure.savefig(draft, format="png", dpi=130)


def _value(scores: Scores, key: str) -> float:
    at = scores.operating_point
    return {F1: at.f1, COUNT_ERROR: at.count_error}.get(key, scores.summary["AP"] or 0.0)
