"""The three ways to a report: train and compare, compare finished runs, or rebuild from a comparison's folder."""

import re
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import to_builtins
from msgspec.structs import asdict, replace

from ciou_plugin.data.dataset import Dataset, read_dataset, with_groups
from ciou_plugin.data.fingerprints import fingerprint, fingerprint_matches
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.engine import folders, processes
from ciou_plugin.engine.data import as_path, data_spec, load_splits
from ciou_plugin.engine.devices import check_device, device_in_words
from ciou_plugin.engine.folders import create_new
from ciou_plugin.engine.train import fine_tuned
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.comparison import (
    CONVENTIONS,
    FILE_NAME,
    Comparison,
    Scoring,
    read_comparison,
    validation_of,
)
from ciou_plugin.evaluation.findings import Findings, Overview, analyse
from ciou_plugin.evaluation.interval import next_seed_count, seeds_needed
from ciou_plugin.evaluation.metrics import check_settings
from ciou_plugin.experiments.compare import workers
from ciou_plugin.experiments.compare.finished import describe_finished
from ciou_plugin.experiments.compare.plan import Design, make_plan, short_names
from ciou_plugin.experiments.compare.tasks import model_tasks, script_facts, setups_of
from ciou_plugin.files import check_writable, write_json
from ciou_plugin.hosts.config import Config, Imports, Options, PathLike
from ciou_plugin.hosts.discovery import load_config
from ciou_plugin.progress import note
from ciou_plugin.reporting.comparison.page import PAPER_TABLE, write_overview, write_report

Splits = tuple[Dataset, Dataset]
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
    given = [name for name, value in (locals() | data_files).items() if value and name != "data_files"]
    check_settings(max_dets, score_thr)
    spec, folder, named = data_spec(data, group_by, pixel_range, **data_files), as_path(work_dir), _listed(configs)
    scoring = Scoring(group_by, max_dets, score_thr, whole_split, box_format, image_ids, category_ids)
    if baseline or candidate:
        _allow_only(given, _FOR_FINISHED, "with `baseline` and `candidate`, whose runs are finished")
        folders.check_folder(folder or folders.WORK_DIRS)
        comparison, dataset = describe_finished(_listed(baseline), _listed(candidate), spec, scoring, split or "val")
        dataset = with_groups(dataset, group_by)  # before a folder is made, as it may refuse the pattern
        folder = folder or create_new(folders.WORK_DIRS / "compare")
        with folders.claiming(folder):
            return _report(analyse(comparison, folder, dataset))
    if not named:
        raise UserError("Nothing is named to compare: give a config, or finished runs in `baseline` and `candidate`.")
    if all(Path(str(each)).is_dir() for each in named):
        allowed = {"configs", *_FOR_ANY, *["work_dir"] * (len(named) > 1)}
        _allow_only(given, allowed, f"on the report of the finished comparison in {named[0]}")
        return _report_again(list(map(str, named)), folder, scoring)
    for run in (each for each in map(str, named) if Path(each).is_dir() or each.endswith(".json")):
        raise UserError(f"{run} is not a config: name finished runs in `baseline` and `candidate`.")
    _allow_only(given, set(given) - {"whole_split", *CONVENTIONS}, "on runs that are trained here")
    counts: dict[str, Any] = {"seeds": seeds, "first_seed": first_seed, "threads": threads}
    design = Design(
        precision=precision,
        max_seeds=max_seeds,
        also=_words(also),
        weights=tuple(map(_weight, _words(loss_weight))),
        amp=amp,
        device=check_device(device),
        max_dets=max_dets,
        **{name: count for name, count in counts.items() if count is not None},
    )
    loaded = [load_config(each, cfg_options, imports).checked() for each in named]
    loaded = [fine_tuned(config, weights, epochs, batch_size) for config in loaded]
    return _train_and_compare(loaded, spec, design, folder, jobs, scoring, split or "val")


def _words(items: Any) -> tuple[str, ...]:
    return tuple(word.strip() for each in _listed(items) for word in _COMMA_OUTSIDE_BRACKETS.split(str(each)))


def _listed(items: Any) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def _weight(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        raise UserError(f"`loss_weight` got {word!r}: give numbers, such as 2 or 1,2,5.") from None


def _allow_only(given: Sequence[str], allowed: set[str], situation: str) -> None:
    for name in (name for name in given if name not in allowed):
        raise UserError(f"{'A config' if name == 'configs' else f'`{name}`'} has no effect {situation}: drop it.")


def _train_and_compare(
    configs: Sequence[Config],
    spec: DataSpec,
    design: Design,
    folder: Path | None,
    jobs: int | None,
    scoring: Scoring,
    split: str,
) -> Findings:
    if processes.find_launcher() == "pytorch":
        raise UserError("A comparison starts its own processes, one for each run: start it without torchrun.")
    folder = folder or folders.WORK_DIRS / f"compare_{configs[0].path.stem}"
    folders.check_folder(folder)
    plan = make_plan(configs, design)
    abouts = [model.config.summary for model in plan.models]
    running = f"Running on {device_in_words(design.device or abouts[0].device)}."
    for line in (*plan.models[1].config.changes, *abouts[0].remarks, *plan.remarks, running):
        note(line)
    splits = _load_splits(configs, spec, split)
    val = with_groups(splits[configs[0].source][1], scoring.group_pattern)
    rows, facts = [], {}
    for model in plan.models:
        own = _facts(model.config, data := splits[model.config.source], design)
        rows.append(model_tasks(model, design, data, own))
        facts[model.title] = {**own, **rows[-1][0].inputs}
    own_val = None if spec.names_val else abouts[0].val
    comparison = Comparison(
        title=plan.title + (f" on {spec.folder.resolve().name}" if spec.folder else ""),
        validation=validation_of(val, spec.val_images or (own_val or find_split(spec, split)).images),
        iou_types=tuple(each for each in abouts[0].iou_types if all(each in about.iou_types for about in abouts)),
        setups=(),
        contrasts=tuple(plan.contrasts),
        facts=_merged(facts),
        scoring=scoring,
        remarks=tuple(plan.remarks),
        precision=design.precision and design.precision / 100,
    )
    known: dict = {}
    done, seeds = 0, design.seeds
    with folders.claiming(folder):
        while done < seeds:
            tasks = [row[at] for at in range(done, seeds) for row in rows]  # an interruption leaves whole pairs
            pace = workers.run_tasks(tasks, folder, design, jobs)
            if not done and all(task.divergence(folder) for task in tasks):
                raise UserError(f"Every run diverged. {tasks[0].title}: {tasks[0].divergence(folder)}")
            setups = tuple(setup for row in rows for setup in setups_of(row[:seeds], folder))
            findings = analyse(replace(comparison, setups=setups), folder, val, known)
            done, seeds = seeds, _next_seeds(findings, design.most_seeds, pace * len(rows))
        return _report(findings)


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


def _load_splits(configs: Sequence[Config], spec: DataSpec, split: str) -> dict[str, Splits]:
    """Each config's data. They may train on different data, but are judged on the same."""
    loaded: dict[tuple, Splits] = {}
    splits = {}
    for config in configs:
        about = config.summary
        key = (about.train, about.val, about.classes, about.iou_types, about.trains_on_masks)
        splits[config.source] = loaded[key] = loaded.get(key) or load_splits(config, spec, split)
        if len({(val.path.resolve(), val.classes) for _, val in loaded.values()}) > 1:
            raise UserError(
                f"{configs[0].path.name} and {config.path.name} are validated on different data or "
                "classes, so that their AP cannot be compared: pass `data` for all of them."
            )
    return splits


def _facts(config: Config, splits: Splits, design: Design) -> dict[str, str]:
    """What else fixes a run's result, beside its config and the files that the config names."""
    device = design.device or config.summary.device
    return {
        "Training data": fingerprint(splits[0]),
        "Validation data": fingerprint(splits[1]),
        "Device": "GPU" if device.startswith("cuda") else device.upper(),
        "Threads for each run": str(design.threads),
        "Mixed precision": "yes" if design.amp else "no",
        "ciou-plugin": version("ciou-plugin"),
        **config.summary.versions,
        **script_facts(config),
    }


def _merged(facts: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Facts that all rows share stand once, and the others under each row's title."""
    return {
        name if all(other.get(name) == value for other in facts.values()) else f"{name} ({title})": value
        for title, own in facts.items()
        for name, value in own.items()
    }


def _report_again(names: Sequence[str], folder: Path | None, scoring: Scoring) -> Findings | Overview:
    """The report of one finished comparison, in its own folder, or the overview of several, in `folder`."""
    if len(names) == 1:
        check_writable(own := Path(names[0]))
        read_comparison(own)  # no other folder is marked as ours
        (own / folders.MARK).touch()  # a copy may have left hidden files behind
        with folders.claiming(own):
            return _report(_reopened(own, scoring))
    folders.check_folder(folder or folders.WORK_DIRS)
    if folder and (folder / FILE_NAME).exists():
        raise UserError(f"{folder} holds the report of one comparison: choose another `work_dir`.")
    found = {name: _reopened(Path(each), scoring) for name, each in zip(short_names(names), names, strict=True)}
    overview = Overview(folder or create_new(folders.WORK_DIRS / "overview"), found)
    with folders.claiming(overview.folder):
        write_overview(found, overview.folder)
    return overview


def _reopened(folder: Path, scoring: Scoring) -> Findings:
    """What is set in `scoring` replaces what the comparison was made with."""
    comparison = read_comparison(folder)
    changed = {name: value for name, value in asdict(scoring).items() if value is not None and value is not False}
    comparison = replace(comparison, scoring=replace(comparison.scoring, **changed))
    stored = comparison.validation
    dataset = read_dataset(
        Source(Path(stored.annotations), Path(stored.images) if stored.images else None),
        classes=stored.classes,
        masks="segm" in comparison.iou_types,
        check_images=stored.fingerprint is not None,
    )
    if stored.fingerprint is not None and not fingerprint_matches(stored.fingerprint, dataset):
        raise UserError(
            f"{stored.annotations} or its images have changed since the runs in {folder} were scored: "
            "restore them, or repeat the command that made the comparison."
        )
    return analyse(comparison, folder, with_groups(dataset, comparison.scoring.group_pattern))


def _report(findings: Findings) -> Findings:
    comparison, folder = findings.comparison, findings.folder
    if (folder / FILE_NAME).exists() and read_comparison(folder) != comparison:
        earlier = create_new(folder / "earlier" / "report")
        for path in (*folder.glob("report.*"), *folder.glob(PAPER_TABLE), folder / FILE_NAME):
            path.rename(earlier / path.name)
        note(f"This folder's last report was of another comparison, and is now in {earlier}")
    if not (folder / FILE_NAME).exists():
        write_json(folder / FILE_NAME, to_builtins(comparison))
    write_report(findings)
    return findings
