"""The runs of a comparison. Each lives in a folder that is named after all that fixes its result."""

from __future__ import annotations

import functools
import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.engine.workdir import HISTORY, METRICS, RESULTS
from ciou_plugin.evaluation.comparison import Arm, Run
from ciou_plugin.experiments.compare.plan import Design, Model
from ciou_plugin.experiments.compare.user_code import Sources, find_package, is_library
from ciou_plugin.files import read_stored
from ciou_plugin.hosts.config import Config
from ciou_plugin.reporting.tables import OURS, STOCK

DIVERGED = "diverged.json"


@dataclass(frozen=True)
class Task:
    """One model on one seed. Its folders, one for each of the model's configs, are relative to the comparison's."""

    model: Model
    seed: int
    splits: tuple[Dataset, Dataset]
    texts: list[str]  # of the model's configs, and their `inputs_of`, when the folders were named
    inputs: Mapping[str, str]
    folders: tuple[Path, ...]

    @property
    def title(self) -> str:
        return f"{self.model.title}, seed {self.seed}"

    def divergence(self, root: Path) -> str | None:
        return divergence_in(root / self.folders[0])

    def is_finished(self, root: Path) -> bool:
        return bool(self.divergence(root)) or all(is_scored(root / folder) for folder in self.folders)


def divergence_in(folder: Path) -> str | None:
    return read_stored(folder / DIVERGED)["reason"] if (folder / DIVERGED).exists() else None


def is_scored(folder: Path) -> bool:
    return (folder / METRICS).exists() and (folder / RESULTS).exists()


def _strings(source: str) -> Iterator[str]:
    """Those in the Python source of a config's value, where a class or function is written by its dotted name."""
    yield source
    yield from (match[2] for match in re.finditer(r"(['\"])(.*?)\1", source))


def _digest_file(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, 1 << 20), b""):
            digest.update(block)
    return digest.hexdigest()


def inputs_of(config: Config, sources: Sources) -> dict[str, str]:
    """Digests of what the config names but does not hold: initial weights, other files, and the user's code."""
    about = config.summary
    strings = [(key, text) for key, value in config.values().items() for text in _strings(value)]
    # The data are known by their fingerprints. Unlike pathlib, os.path takes any string.
    paths = {os.path.expanduser(name) for key, name in strings if "ann_file" not in key}  # noqa: PTH111
    files = {Path(path).resolve() for path in (*about.initial_weights, *paths) if os.path.isfile(path)}  # noqa: PTH113

    is_code = config.host == "detectron2" and config.path.suffix == ".py" and "::" not in config.source
    checkout = [
        folder for folder in find_package(config.host) if not is_library(folder)
    ]  # where users add their losses
    imported = [path for folder in checkout for path in sorted(folder.rglob("*.py")) if "configs" not in path.parts]
    code = sources.digests(about.imports, imported, [config.path] * is_code, [text for _, text in strings])
    return {
        **{f"Contents of {path}": _digest_file(path) for path in sorted(files)},
        **{f"Code in {path}": digest for path, digest in sorted(code.items())},
    }


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def model_tasks(
    model: Model,
    design: Design,
    splits: tuple[Dataset, Dataset],
    facts: Mapping[str, str],
    sources: Sources,
) -> list[Task]:
    """A change of the config, of its inputs or of `facts` gives new folders, and leaves the old ones as they are."""
    inputs, name = inputs_of(model.config, sources), re.sub(r"[^\w.+-]+", "_", model.name)[-80:]
    texts = [config.text for config in model.configs]
    digest = _digest(texts[0], design.max_dets, facts, sorted(inputs.values()))
    inner = [f"cluster-nms-{_digest(text)}" for text in texts[1:]]
    folders = [Path("runs", f"{name}-seed{seed}-{digest}") for seed in range(design.seeds)]
    return [
        Task(model, seed, splits, texts, inputs, (folder, *(folder / each for each in inner)))
        for seed, folder in enumerate(folders)
    ]


def arms_of(tasks: Sequence[Task], root: Path) -> list[Arm]:
    """Those of one model's finished tasks."""
    model, arms = tasks[0].model, []
    for at, (text, nms) in enumerate(zip(tasks[0].texts, (STOCK, OURS) if model.ours else (None,), strict=True)):
        runs = [
            Run(
                task.seed,
                (task.folders[at] / RESULTS).as_posix(),
                None if at else (task.folders[0] / HISTORY).as_posix(),
                task.divergence(root),
            )
            for task in tasks
        ]
        arms.append(Arm(model.title, nms, tuple(runs), text))
    return arms
