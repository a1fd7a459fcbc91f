"""The rows of a comparison. Each run lives in a folder that is named after all that fixes its result."""

import hashlib
import json
import os
import pickletools
import re
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from loky.backend.reduction import dumps

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.engine.workdir import METRICS, RESULTS
from ciou_plugin.evaluation.comparison import RunFiles, Setup
from ciou_plugin.experiments.compare.plan import Design, Model
from ciou_plugin.experiments.compare.user_code import file_digests, files_of, own_files
from ciou_plugin.files import read_stored
from ciou_plugin.hosts.config import Config
from ciou_plugin.hosts.training import HISTORY
from ciou_plugin.ops.registry import REGISTERED, find_kind
from ciou_plugin.reporting.tables import OURS, STOCK

DIVERGED = "diverged.json"
Splits = tuple[Dataset, Dataset]


class Row:
    """One model on its data, with a run for each seed. A change of its config, inputs or facts gives new folders."""

    def __init__(self, model: Model, design: Design, splits: Splits, root: Path) -> None:
        self.model, self.design, self.splits, self.root = model, design, splits, root
        self.texts = [config.text for config in model.configs]
        self.inputs, device = inputs_of(model.config), design.device or model.config.summary.device
        self.facts = {  # what else fixes a run's result, beside its config and the files that the config names
            "Training data": fingerprint(splits[0]),
            "Validation data": fingerprint(splits[1]),
            "Device": "GPU" if device.startswith("cuda") else device.upper(),
            "Threads for each run": str(design.threads),
            "Mixed precision": "yes" if design.amp else "no",
            "ciou-plugin": version("ciou-plugin"),
            **model.config.summary.versions,
            **script_facts(model.config),
        }
        # Runs with the same can share a process. Other code may change the host.
        self.code = {model.config.host, *(name for name in self.inputs if name.endswith(".py"))}

    def title(self, seed: int) -> str:
        return f"{self.model.title}, seed {seed}"

    def folders(self, seed: int) -> list[Path]:
        """One for each of the model's configs. The first is trained, and the others are scored inside it."""
        name = re.sub(r"[^\w.+-]+", "_", self.model.name)[-80:]
        digest = _digest(self.texts[0], self.splits[1].given_cap, self.facts, sorted(self.inputs.values()))
        first = self.root / "runs" / f"{name}-seed{seed}-{digest}"
        return [first, *(first / f"cluster-nms-{_digest(text)}" for text in self.texts[1:])]

    def divergence(self, seed: int) -> str | None:
        return divergence_in(self.folders(seed)[0])

    def is_finished(self, seed: int) -> bool:
        files = [folder / name for folder in self.folders(seed) for name in (METRICS, RESULTS)]
        return bool(self.divergence(seed)) or all(map(Path.exists, files))

    def setups(self, seeds: range) -> Iterator[Setup]:
        """One for each of the model's configs, with the finished runs of these seeds."""
        for at, nms in enumerate((STOCK, OURS) if self.model.ours else [None]):
            runs = []
            for seed in seeds:
                folder = self.folders(seed)[at].relative_to(self.root).as_posix()
                history = None if at else f"{folder}/{HISTORY}"
                runs.append(RunFiles(seed, f"{folder}/{RESULTS}", history, self.divergence(seed)))
            yield Setup(self.model.title, nms, tuple(runs), self.texts[at])


def divergence_in(folder: Path) -> str | None:
    return read_stored(folder / DIVERGED)["reason"] if (folder / DIVERGED).exists() else None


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
    files += own_files(text for text in strings if re.fullmatch(r"\w+(\.\w+)+", text))
    files += [config.path] * (config.host == "detectron2" and config.path.suffix == ".py" and "::" not in config.source)
    for start in own_files([config.host]):  # users add losses to a checkout
        files += [path for path in start.parent.rglob("*.py") if "configs" not in path.parts]
    return {f"Contents of {path}": digest for path, digest in sorted(file_digests(files).items())}


def script_facts(config: Config) -> dict[str, str]:
    """A loss from a script or notebook is known by what the workers are sent, and by the modules named in that."""
    facts = {}
    for kind in _loss_kinds(config):
        if ":" not in kind:
            sent = bytes(dumps(REGISTERED[kind]))
            words = [word for _, word, _ in pickletools.genops(sent) if isinstance(word, str)]
            files = own_files(sys.modules.keys() & words)
            facts[f"Code of {kind}"] = _digest(sent.hex(), sorted(file_digests(files).values()))
    return facts


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:10]
