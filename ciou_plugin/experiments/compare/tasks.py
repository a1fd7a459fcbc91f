"""The runs of a comparison. Each lives in a folder that is named after all that fixes its result."""

import hashlib
import json
import os
import pickletools
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from loky.backend.reduction import dumps

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.engine.workdir import HISTORY, METRICS, RESULTS
from ciou_plugin.evaluation.comparison import RunFiles, Setup
from ciou_plugin.experiments.compare.plan import Design, Model
from ciou_plugin.experiments.compare.user_code import file_digests, files_of, is_library
from ciou_plugin.files import read_stored
from ciou_plugin.hosts.config import Config
from ciou_plugin.ops.registry import REGISTERED, find_kind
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

    @property
    def code(self) -> set[str]:
        """Tasks with the same can share a process. Other code may change the host."""
        return {self.model.config.host, *(name for name in self.inputs if name.endswith(".py"))}

    def divergence(self, root: Path) -> str | None:
        return divergence_in(root / self.folders[0])

    def is_finished(self, root: Path) -> bool:
        return bool(self.divergence(root)) or all(is_scored(root / folder) for folder in self.folders)


def divergence_in(folder: Path) -> str | None:
    return read_stored(folder / DIVERGED)["reason"] if (folder / DIVERGED).exists() else None


def is_scored(folder: Path) -> bool:
    return (folder / METRICS).exists() and (folder / RESULTS).exists()


def _loss_kinds(config: Config) -> set[str]:
    return {kind for head in config.detector.losses if head.loss and (kind := find_kind(head.loss.name))}


def inputs_of(config: Config) -> dict[str, str]:
    """Digests of what the config names but does not hold: initial weights, other files, and the user's code."""
    # The data are known by their fingerprints. A class or function is written by its dotted name, with no quotes.
    values = [value for key, value in config.values().items() if "ann_file" not in key]
    strings = {*values, *(text for value in values for _, text in re.findall(r"(['\"])(.*?)\1", value))}
    paths = map(os.path.expanduser, (*config.summary.initial_weights, *strings))
    files = [Path(path).resolve() for path in paths if os.path.isfile(path)]  # noqa: PTH113  (it takes any string)

    sources = [*config.imports, *config.summary.imports, *(kind.rpartition(":")[0] for kind in _loss_kinds(config))]
    files += [path for each in sources for path in ([Path(each)] if each.endswith(".py") else files_of(each))]
    dotted = [text for text in strings if re.fullmatch(r"\w+(\.\w+)+", text)]
    files += [path for name in dotted for path in files_of(name) if not is_library(path)]
    files += [config.path] * (config.host == "detectron2" and config.path.suffix == ".py" and "::" not in config.source)
    for start in (path for path in files_of(config.host) if not is_library(path)):  # users add losses to a checkout
        files += [path for path in start.parent.rglob("*.py") if "configs" not in path.parts]
    return {f"Contents of {path}": digest for path, digest in sorted(file_digests(files).items())}


def script_facts(config: Config) -> dict[str, str]:
    """A loss from a script or notebook is known by what the workers are sent, and by the modules named in that."""
    facts = {}
    for kind in (kind for kind in _loss_kinds(config) if ":" not in kind):
        sent = bytes(dumps(REGISTERED[kind]))
        modules = [name for _, name, _ in pickletools.genops(sent) if isinstance(name, str) and name in sys.modules]
        files = [path for name in modules for path in files_of(name) if not is_library(path)]
        facts[f"Code of {kind}"] = _digest(sent.hex(), sorted(file_digests(files).values()))
    return facts


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]


def model_tasks(model: Model, design: Design, splits: tuple[Dataset, Dataset], facts: Mapping[str, str]) -> list[Task]:
    """One for each seed that may be needed. A change of the config, its inputs or `facts` gives new folders."""
    inputs, name = inputs_of(model.config), re.sub(r"[^\w.+-]+", "_", model.name)[-80:]
    texts = [config.text for config in model.configs]
    digest = _digest(texts[0], design.max_dets, facts, sorted(inputs.values()))
    inner = [f"cluster-nms-{_digest(text)}" for text in texts[1:]]
    seeds = range(design.first_seed, design.first_seed + design.most_seeds)
    folders = {seed: Path("runs", f"{name}-seed{seed}-{digest}") for seed in seeds}
    return [
        Task(model, seed, splits, texts, inputs, (folder, *(folder / each for each in inner)))
        for seed, folder in folders.items()
    ]


def setups_of(tasks: Sequence[Task], root: Path) -> list[Setup]:
    """Those of one model's finished tasks."""
    model, setups = tasks[0].model, []
    for at, (text, nms) in enumerate(zip(tasks[0].texts, (STOCK, OURS) if model.ours else (None,), strict=True)):
        runs = [
            RunFiles(
                task.seed,
                (task.folders[at] / RESULTS).as_posix(),
                None if at else (task.folders[0] / HISTORY).as_posix(),
                task.divergence(root),
            )
            for task in tasks
        ]
        setups.append(Setup(model.title, nms, tuple(runs), text))
    return setups
