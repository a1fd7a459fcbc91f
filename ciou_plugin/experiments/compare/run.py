"""`compare`: it trains seed after seed until the verdicts are sharp enough, or else reports on finished runs."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.engine import folders, processes
from ciou_plugin.engine.data import as_path, data_spec, load_splits
from ciou_plugin.engine.detector import announce
from ciou_plugin.engine.devices import check_device
from ciou_plugin.engine.train import fine_tuned
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import CONVENTIONS, Comparison, Scoring, Validation
from ciou_plugin.evaluation.findings import Findings, Overview, analyse
from ciou_plugin.evaluation.interval import next_seed_count, seeds_needed
from ciou_plugin.experiments.compare import workers
from ciou_plugin.experiments.compare.finished import compare_finished, report, report_again
from ciou_plugin.experiments.compare.plan import Design, make_plan
from ciou_plugin.experiments.compare.rows import Row
from ciou_plugin.hosts.config import Config, Imports, Options, PathLike
from ciou_plugin.hosts.discovery import load_config
from ciou_plugin.ops.checks import check_score
from ciou_plugin.progress import note

DEFAULT_MAX_SEEDS = 50
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^()]*(?:\([^()]*\)[^()]*)*\))")
_FOR_ANY = {"group_by", "max_dets", "score_thr", "whole_split", *CONVENTIONS}
_FOR_FINISHED = {"baseline", "candidate", "data", "split", "val_annotations", "val_images", "work_dir", *_FOR_ANY}


def compare(
    configs: Config | PathLike | Sequence[Config | PathLike] | None = None,
    data: PathLike | None = None,
    *,
    seeds: int | None = None,
    precision: float | None = None,
    max_seeds: int | None = None,
    first_seed: int | None = None,
    also: str | Sequence[str] | None = None,
    loss_weight: float | Sequence[float | str] | None = None,
    weights: PathLike | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    amp: bool = False,
    cfg_options: Options | None = None,
    imports: Imports = None,
    device: str | None = None,
    jobs: int | None = None,
    threads: int | None = None,
    baseline: PathLike | Sequence[PathLike] | None = None,
    candidate: PathLike | Sequence[PathLike] | None = None,
    whole_split: bool = False,
    box_format: str | None = None,
    image_ids: str | None = None,
    category_ids: str | None = None,
    pixel_range: tuple[float, float] | None = None,
    split: str | None = None,
    group_by: str | None = None,
    max_dets: int | None = None,
    score_thr: float | None = None,
    work_dir: PathLike | None = None,
    **data_files: PathLike | None,
) -> Findings | Overview:
    """Train losses or configs on paired seeds, say whether they differ, and write a report into the result's `folder`.

    Args:
        configs: One config, to train with GIoU and CIoU; several, to set against the first; the folder of a
            finished comparison, to rebuild its report; or several folders, for one table of them all.
        seeds, first_seed: How many paired seeds, 3 by default; and the first of them, by default 0.
        precision, max_seeds: Add seeds until each interval is within ± this many points of AP, but stop at
            `max_seeds`, by default 50.
        also: More losses, such as "siou" or "ciou(aspect_gate=0)". "original" is the config's own.
        loss_weight: Train every loss at this weight, or at each of several.
        jobs, threads: Runs at a time, by default one for each GPU or core; and CPU threads for each, by default 1.
        baseline, candidate: In place of `configs`, finished runs: work folders or results files, each as [NAME=]RUN.
        whole_split: Give a verdict although a results file has no detection on many images.
        work_dir: Where to save. Finished runs there are reused.
        others: As in `train`, `evaluate` and `tune_nms`.

    >>> compare("small_ciou", "my_data", also=["siou"], seeds=5)
    """
    given = {name: value for name, value in (locals() | data_files).items() if value is not None}
    del given["data_files"]
    check_score("`score_thr`", score_thr or 0)
    spec = data_spec(data, group_by, pixel_range, max_dets, **data_files)
    folder, named = as_path(work_dir), _texts(configs)
    scoring = Scoring(group_by, max_dets, score_thr, whole_split, box_format, image_ids, category_ids)
    if baseline or candidate:
        _allow_only(given, _FOR_FINISHED, "with `baseline` and `candidate`, whose runs are finished")
        return compare_finished(_texts(baseline), _texts(candidate), spec, split or "val", scoring, folder)
    if not named:
        raise UserError("Nothing is named to compare: give a config, or finished runs in `baseline` and `candidate`.")
    if all(Path(each).is_dir() for each in named):
        allowed = {"configs", *_FOR_ANY, *["work_dir"] * (len(named) > 1)}
        _allow_only(given, allowed, f"on the report of the finished comparison in {named[0]}")
        return report_again(named, folder, scoring)
    for run in named:
        if Path(run).is_dir() or run.endswith(".json"):
            raise UserError(f"{run} is not a config: name finished runs in `baseline` and `candidate`.")
    _allow_only(given, set(given) - {"whole_split", *CONVENTIONS}, "on runs that are trained here")
    given["also"], given["loss_weight"] = _words(also), tuple(map(_weight, _words(loss_weight)))
    given["device"] = check_device(device)
    design = Design(**{name: given[name] for name in Design.__annotations__ if name in given})
    loaded = [load_config(each, cfg_options, imports).checked() for each in _listed(configs)]
    loaded = [fine_tuned(config, weights, epochs, batch_size) for config in loaded]
    return _train_and_compare(loaded, spec, design, scoring, folder)


def _words(items: Any) -> tuple[str, ...]:
    return tuple(word.strip() for each in _texts(items) for word in _COMMA_OUTSIDE_BRACKETS.split(each))


def _texts(items: Any) -> list[str]:
    return list(map(str, _listed(items)))


def _listed(items: Any) -> Sequence[Any]:
    return [] if items is None else items if isinstance(items, list | tuple) else [items]


def _weight(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise UserError(f"`loss_weight` got {word!r}: give numbers, such as 2 or 1,2,5.") from None


def _allow_only(given: dict[str, Any], allowed: set[str], situation: str) -> None:
    for name, value in given.items():
        if value and name not in allowed:
            raise UserError(f"{'A config' if name == 'configs' else f'`{name}`'} has no effect {situation}: drop it.")


def _train_and_compare(
    configs: Sequence[Config], spec: DataSpec, design: Design, scoring: Scoring, folder: Path | None
) -> Findings:
    if processes.find_launch().launcher == "pytorch":
        raise UserError("A comparison starts its own processes, one for each run: start it without torchrun.")
    folder = folder or folders.WORK_DIRS / f"compare_{configs[0].path.stem}"
    folders.check_folder(folder)
    plan = make_plan(configs, design)
    abouts = [model.config.summary for model in plan.models]
    announce(plan.models[1].config, design.device or abouts[0].device)
    for line in plan.remarks:
        note(line)
    splits = {config.source: load_splits(config, spec, design.split) for config in configs}
    if len({(val.path.resolve(), val.classes) for _, val in splits.values()}) > 1:  # they may train on different data
        raise UserError("The configs are validated on different data or classes: pass `data` for all of them.")
    rows = [Row(model, design, splits[model.config.source], folder) for model in plan.models]
    val, own_val = rows[0].splits[1], None if spec.names_val else abouts[0].val
    images = (spec.val_images or own_val.images) if own_val else find_split(spec, design.split).images
    comparison = Comparison(
        title=plan.title + (f" on {spec.folder.resolve().name}" if spec.folder else ""),
        validation=Validation.of(val, images),
        iou_types=tuple(each for each in abouts[0].iou_types if all(each in about.iou_types for about in abouts)),
        setups=(),
        contrasts=tuple(plan.contrasts),
        facts=_merged_facts(rows),
        scoring=scoring,
        remarks=tuple(plan.remarks),
        precision=design.precision and design.precision / 100,
    )
    known: dict = {}
    done, count, most = 0, design.seeds, design.max_seeds or max(design.seeds, DEFAULT_MAX_SEEDS)
    with folders.claiming(folder):
        while done < count:
            seeds = range(design.first_seed, design.first_seed + count)
            pace = workers.run_seeds(rows, seeds[done:])
            setups = tuple(setup for row in rows for setup in row.setups(seeds))
            if all(setup.diverged == count for setup in setups):
                raise UserError(f"Every run diverged. {rows[0].title(seeds[0])}: {rows[0].divergence(seeds[0])}")
            findings = analyse(replace(comparison, setups=setups), folder, val, known)
            done, count = count, _next_seeds(findings, most, pace * len(rows))
        return report(findings)


def _next_seeds(findings: Findings, most: int, seconds_each: float) -> int:
    """How many seeds to have at the next look. It tells the user what the wanted precision will take."""
    seeds, precision = findings.seeds, findings.comparison.precision
    aps = [ap for outcome in findings.outcomes for each in outcome.differences.values() if (ap := each["AP"])]
    if not (precision and aps) or (needed := seeds_needed(aps, seeds, precision)) == seeds:
        return seeds
    forecast = f"about {needed:,} are needed" + f", and `max_seeds` allows {most}" * (needed > most)
    if seconds_each and seeds < most:
        forecast += f". That will take about {workers.duration(seconds_each * (min(needed, most) - seeds))} more"
    note(f"With {seeds} seeds the widest interval is ±{100 * max(ap.margin for ap in aps):.2f} AP: {forecast}.")
    return next_seed_count(seeds, needed, most)


def _merged_facts(rows: Sequence[Row]) -> dict[str, str]:
    """Facts that all rows share stand once, and the others under each row's title."""
    facts = {row.model.title: row.facts | row.inputs for row in rows}
    return {
        name if all(other.get(name) == value for other in facts.values()) else f"{name} ({title})": value
        for title, own in facts.items()
        for name, value in own.items()
    }
