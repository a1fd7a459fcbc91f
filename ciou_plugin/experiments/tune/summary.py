"""What a search of NMS settings found: in words, in tables, as JSON and as a plot."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ciou_plugin.evaluation.metrics import Scores, scores_as_json
from ciou_plugin.experiments.tune.replay import Setting
from ciou_plugin.experiments.tune.search import F1, KEYS, ROWS, Search, is_plain
from ciou_plugin.hosts.config import Config
from ciou_plugin.ops.options import NMSOptions
from ciou_plugin.reporting import plots
from ciou_plugin.reporting.tables import Table, in_words, interval, points, signed


@dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune_nms` returns."""

    found: Search
    written: str  # the row whose setting the config holds
    nms: NMSOptions  # as the config holds it
    scores: Scores  # what the config gives on all images
    mask_ap: dict[str, float]  # of the rows that were scored for it
    config: Config
    plot: Path

    @property
    def advice(self) -> str:
        """One sentence: which setting the config holds, why, and what it gains."""
        found, row, why = self.found, self.written, ""
        if row != found.winner:
            why = f", as the {ROWS[found.winner]} lowers mask AP"
        elif row != "tuned":
            why = ", as tuning did not beat it on held-out images"
        if row == "stock":
            return f"Keep the stock NMS, which the config holds{why}."
        gain = found.gain(row)
        verdict = in_words(gain, KEYS[found.metric])
        advice = "Keep the stock NMS: the config" if gain and gain.verdict == "worse" else "Use the config, which"
        return f"{advice} holds the {ROWS[row]}{why}; held out, against the stock NMS: {verdict}."


def table(tuning: Tuning) -> Table:
    """AP and AR are those of all detections, and F1 and the count error those at each row's cuts."""
    found, metrics = tuning.found, ("AP", f"AR{tuning.scores.max_dets}")
    rows = []
    for row, scores in found.scores.items():
        gain, point = None if row == "stock" else found.gain(row), scores.operating_point
        figures = [points(scores.summary[metric]) for metric in metrics]
        held_out = [signed(gain.mean), interval(gain)] if gain else ["", ""]
        rows.append([ROWS[row], *figures, points(point.f1), f"{point.count_error:.2f}", *held_out])
    header = ["NMS", *metrics, F1, "Count err.", "Held out", "95% interval"]
    title = f"On all images, and the change in {KEYS[found.metric]} on held-out ones, of {len(found.tried)} settings"
    masks = ", ".join(f"{points(ap)} with the {ROWS[row]}" for row, ap in tuning.mask_ap.items())
    return Table(title, header, rows, masks and f"Mask AP on all images, with no new cut: {masks}.")


def as_json(tuning: Tuning) -> dict[str, Any]:
    def row(setting: Setting | None, scores: Scores) -> dict[str, Any]:
        return {"nms": setting.in_effect() if setting else {}, **scores_as_json({"bbox": scores})}

    found = tuning.found
    return {
        "config": str(tuning.config),
        "plot": str(tuning.plot),
        "metric": found.metric,
        "written": tuning.written,
        "advice": tuning.advice,
        **row(tuning.nms, tuning.scores),
        "mask_ap": tuning.mask_ap,
        "settings_tried": len(found.tried),
        "all_images": {name: row(found.settings.get(name), scores) for name, scores in found.scores.items()},
        "held_out": {
            f"{after}_against_{before}": {key: gain and vars(gain) for key, gain in gains.items()}
            for (after, before), gains in found.gains.items()
        },
        "tried": [{"nms": each.in_effect(), KEYS[found.metric]: value} for each, value in found.tried.items()],
    }


def _family(options: NMSOptions) -> str:
    if options.class_agnostic:
        return "across classes"
    parts = ["decay"] * (options.decay is not None) + ["merge"] * (options.merge_threshold is not None)
    return "plain NMS" if is_plain(options) else " and ".join(parts) or "DIoU or CIoU criterion"


def plot(found: Search, path: Path) -> None:
    key, (scale, better) = KEYS[found.metric], (1, min) if found.metric == "count" else (100, max)
    best: dict[str, dict[float, float]] = {}
    for setting, value in found.tried.items():
        if isinstance(setting, NMSOptions):
            curve = best.setdefault(_family(setting), {})
            curve[setting.iou_threshold] = better(curve.get(setting.iou_threshold, scale * value), scale * value)
    with plots.saved(path, 2 * plots.WIDTH, 4) as figure:
        left, right = figure.subplots(1, 2, width_ratios=[3, 2])
        for family, curve in best.items():
            left.plot(*zip(*sorted(curve.items()), strict=True), ".-", label=family)
        levels = {row: scale * found.tried[each] for row, each in found.settings.items()}
        for row, dashes in (("stock", ":"), ("soft", "--")):
            if row in levels:
                left.axhline(levels[row], color="black", linestyle=dashes, linewidth=1, label=ROWS[row])
        low, high = min(levels.values()), max(levels.values())
        margin = high - low + 0.1  # poor settings run off the plot
        left.set(xlabel="iou_threshold", ylabel=key, ylim=(low - margin, high + margin / 2))
        left.set_title("The best setting of each sort, on all images")
        left.grid(alpha=0.25)
        left.legend(loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=3)
        gains = {f"{ROWS[row]} against {ROWS[baseline]}": found.gain(row, baseline) for row, baseline in found.gains}
        plots.draw_intervals(right, {name: gain for name, gain in gains.items() if gain}, key)
        right.set_title("Held out, with 95% intervals")
