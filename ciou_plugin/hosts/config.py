"""A loaded config of either host. Each adapter has a subclass, through which all else reaches that host."""

from __future__ import annotations

import ast
import copy
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ciou_plugin.errors import UserError
from ciou_plugin.files import check_new_file, write_text
from ciou_plugin.hosts.keys import differences, is_under
from ciou_plugin.hosts.swap import DEFAULT_LOSS, Swap, named_nms
from ciou_plugin.ops.checks import check_counts

if TYPE_CHECKING:
    from torch.nn import Module

    from ciou_plugin.data.records import IouType, Source
    from ciou_plugin.hosts.detector import DetectorSettings
    from ciou_plugin.hosts.predictor import Predictor
    from ciou_plugin.hosts.training import Training

PathLike = str | os.PathLike[str]
Imports = PathLike | Sequence[PathLike] | None
Options = Mapping[str, Any] | Sequence[str]
# From boxes, scores, labels and the settings of mmcv's `soft_nms` to the new scores, falling, and their indices.
SoftNmsFunction = Callable[..., tuple[Any, Any]]


class Summary(NamedTuple):
    """What a config says of a run, beside its detector."""

    iou_types: tuple[IouType, ...]
    train: tuple[Source, ...]  # the config's own data, where those are COCO files
    val: Source | None
    classes: tuple[str, ...] | None  # where the config names the classes of its own data, in label order
    seed: int | None
    work_dir: Path | None
    device: str  # where the host would run the model
    versions: Mapping[str, str]  # of the host's packages
    initial_weights: tuple[Path | str, ...]  # all that training starts from: a Path for a file, else its address
    test: Source | None = None  # where the config tests on other data than it validates on
    imports: tuple[str, ...] = ()  # the modules that the config asks for by name
    trains_on_masks: bool = False  # though it may predict none, as with copy-and-paste augmentation
    raw_pixels: bool = False  # it asks for each file's own values, so that none is converted
    remarks: tuple[str, ...] = ()  # on settings that only the host's own tools use


class Config(ABC):
    """A detector's config, read once by `load_config`. It never changes: each `with_` method returns a new one.

    >>> config = load_config("small_ciou").with_loss("eiou").with_nms(merge_threshold=0.7)
    >>> config.save("mine.py")
    """

    host: str
    keys: Mapping[str, str]  # where it holds "weights", "batch_size", "rate", "max_iter" and the like
    suffixes: tuple[str, ...]  # those that a config which builds on this one can have
    zoo: Path  # the folder of the host's own configs
    soft_nms: SoftNmsFunction | None = None  # the baseline for our NMS, where the host has one
    not_for_training: re.Pattern[str]  # matches the lines of `text` that do not bear on training

    imports: tuple[str, ...] = ()  # the files and modules that `load_config` imported for it
    option_keys: tuple[str, ...] = ()
    lost_options: tuple[str, ...] = ()  # the keys of options that a later change of loss or NMS replaced
    changes: tuple[str, ...] = ()  # in words: what was changed since loading, and what could not be
    tta = False
    _origin: tuple[Any, ...]  # the function and the arguments that made it
    epochs: int | None = None  # these two enter `cfg` only once the data are known
    batch_size: int | None = None

    def __init__(self, source: str, path: Path, cfg: Any) -> None:
        """`source` is the absolute path or the model-zoo name of the file `path`, and `cfg` the host's own object."""
        self.source, self.path, self.cfg = source, path, cfg

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process loads the file and repeats the changes, which also imports the user's modules there."""
        return self._origin

    def __str__(self) -> str:
        return self.source

    def __repr__(self) -> str:
        return f"<{self.host} config {self.path.name}>"

    def with_options(self, options: Options) -> Config:
        """With other values under dotted keys: a mapping, or texts such as "KEY=VALUE" as a shell gives them."""
        return self._derived("_set_options", copy.deepcopy(options)) if options else self

    def with_loss(self, loss: str | None = None, loss_weight: float | None = None) -> Config:
        """With another box loss, such as "giou" or "ciou(power=2)", or weight. An IoU loss keeps its weight."""
        return self.swapped(loss=loss, loss_weight=loss_weight).checked()

    def with_nms(self, rule: str | None = None, **options: Any) -> Config:
        """With our NMS. `rule` is "recipe", "merge-only" for the stock NMS's boxes better placed, or "stock".

        `options` are keywords of `cluster_nms`. They change the named `rule` if there is one, or else the
        config's own settings of our NMS, or else the recipes'.
        """
        return self.swapped(nms=named_nms(self.detector, rule, **options)).checked()

    def adapted(
        self,
        loss: str | None = None,
        loss_weight: float | None = None,
        nms_only: bool = False,
        reset_nms: bool = False,
        merge_only: bool = False,
    ) -> Config:
        """With our loss and NMS, as `ciou adapt` puts them in. A config that has them changes only as named."""
        if nms_only and (loss is not None or loss_weight is not None):
            raise UserError("`nms_only` leaves the loss alone: drop it, or drop `loss` and `loss_weight`.")
        if reset_nms and merge_only:
            raise UserError("`reset_nms` asks for the recipes' rule and `merge_only` for another: drop one.")
        rule = "recipe" if reset_nms else "merge-only" if merge_only else None
        with_our_loss = [head for head in self.detector.losses if head.loss and head.loss.ours]
        is_adapted = with_our_loss or any(head.ours for head in self.detector.nms)
        fills_in = not (is_adapted and (loss or loss_weight or rule))
        if fills_in and loss is None and not nms_only and all(head.rpn for head in with_our_loss):
            loss = DEFAULT_LOSS
        nms = named_nms(self.detector, rule) if rule or fills_in else None
        return self.swapped(loss=loss, loss_weight=loss_weight, nms=nms).checked()

    def save(self, output: PathLike, force: bool = False) -> Path:
        """Write a short config that builds on this one's file, and loads in the host's own tools too.

        It spells out our loss and NMS, so no later change of a recipe alters them. `force` replaces another file.
        """
        output = Path(output).expanduser()
        self.checked().check_output(output, force=True)
        text = self.short_text(output)
        self.check_output(output, force or not output.exists() or output.read_bytes() == text.encode())
        write_text(output, text)
        return output

    def check_output(self, output: Path, force: bool | None = None) -> None:
        """Call this before any long work that ends in `save`."""
        if output.exists() and any(map(output.samefile, self.files)):
            raise UserError(f"The new config builds on {output}, so it cannot replace it: choose another name.")
        if not output.suffix.islower():  # the hosts tell a config's format by its ending
            raise UserError(f"`output` is {output}: end its name in {self.suffixes[0]}, in lower case.")
        check_new_file("output", output, *self.suffixes, force=force)

    def swapped(self, **changes: Any) -> Config:
        """With the changes that these fields of `Swap` ask for. Options that they replace are only noted."""
        swap = Swap(**changes)
        return self if swap == Swap() else self._derived("_swap", swap)

    def checked(self) -> Config:
        """The config itself, unless an option has been replaced, or the model would not read a setting of ours."""
        for key in self.lost_options:
            raise UserError(
                f"The option {key} would have no effect, as the change of loss or NMS replaces it: drop it, "
                "or choose a loss and NMS that keep that setting, such as ciou-ungated for an aspect gate of 0."
            )
        self.detector.check()
        return self

    def down_to(self, score: float) -> Config:
        """With a detector that returns scores as low as this one."""
        detector, config = self.detector, self
        ours = detector.final and detector.final.ours
        if score < (detector.score_threshold or 0):
            config = config.swapped(score_threshold=score)
        if ours and score < max(detector.cuts or [detector.min_score or 0]):
            config = config.swapped(nms=replace(ours.without_cuts(), min_score=score))
        return config

    def nms_pair(self) -> tuple[Config, Config]:
        """With the stock NMS and with ours, under one threshold and cap. Ours keeps the config's settings."""
        detector = self.detector
        if (final := detector.final) is None:
            raise UserError(f"There is no NMS to compare, as {detector.no_nms}: choose a detector that ends in one.")
        # Only one of the two has a cut on the final score, so that becomes the threshold of both.
        score = detector.score_threshold if final.min_score is None else final.min_score
        ours = final.ours.without_cuts() if final.ours else "ours"
        return self.swapped(nms="stock", score_threshold=score), self.swapped(nms=ours, score_threshold=score)

    def with_classes(self, classes: Sequence[str]) -> Config:
        """For the host's own tools. Ours take the classes from the data or the checkpoint."""
        return self._derived("_set_classes", tuple(classes))

    def with_tta(self) -> Config:
        return self._derived("_use_tta")

    def fine_tuned(self, weights: Path | None, epochs: int | None, batch_size: int | None) -> Config:
        """With other initial weights, passes over the images, or images in a step of all processes together."""
        check_counts(epochs=epochs, batch_size=batch_size)
        for name, value, settings in (
            ("weights", weights, ["weights"]),
            ("epochs", epochs, ["max_epochs", "max_iter"]),
            ("batch_size", batch_size, ["batch_size"]),
        ):
            if value is not None and (both := set(map(self.keys.get, settings)) & set(self.option_keys)):
                raise UserError(f"`{name}` and the option {both.pop()} set the same thing: drop one.")
        return self._derived("_fine_tune", weights, epochs, batch_size)

    def has_option(self, key: str) -> bool:
        """Whether an option names this setting, or a section with it. What the user has typed is not rescaled."""
        return any(is_under(key, option) for option in self.option_keys)

    @cached_property
    def text(self) -> str:
        """The whole config, resolved. Work folders store it, to know their runs by."""
        schedule = {"--epochs": self.epochs, "--batch-size": self.batch_size}
        values = self.values() | {key: str(value) for key, value in schedule.items() if value}
        return "".join(f"{key} = {value}\n" for key, value in sorted(values.items()))

    def training_lines(self, text: str) -> set[str]:
        """Those lines of a config's `text` that bear on training. It may be an earlier release's."""
        return {line for line in text.splitlines() if not self.not_for_training.match(line)}

    @cached_property
    def files(self) -> list[Path]:
        """This config's file and all that it builds on, nearest first. The bases of the zoo's are left out."""
        files = [self.path]
        for path in files:  # which grows by the bases of each
            if not path.resolve().is_relative_to(self.zoo):
                files += [*self._bases(path), *_relative_imports(path)]
        return [path.resolve() for path in files]

    def path_from(self, output: Path) -> str:
        """How `output` names this config's file: by a relative path within a project, so that it can be moved whole."""
        base, folder = self.path.absolute(), output.absolute().parent
        together = base.is_relative_to(folder) or all(path.is_relative_to(Path.cwd()) for path in (base, folder))
        is_linked = Path(os.path.normpath(folder)) != folder.resolve()  # the hosts differ on ".." after a link
        return os.path.relpath(base, folder) if base.parent == folder or (together and not is_linked) else str(base)

    def checkpoint_classes(self, checkpoint: Path) -> tuple[str, ...]:
        """The names that it stores, if any."""
        return self._engine("checkpoints").Checkpoint(checkpoint).classes

    def load(self, checkpoint: Path, classes: Sequence[str] | None, device: str) -> Predictor:
        """The checkpoint's own class names come first, then the config's if they include `classes`, then `classes`."""
        return self._engine("predict").load(self.copy(), checkpoint, classes or (), device)

    def train(self, training: Training) -> None:
        """Checkpoints are written whole or not at all, hold their class names, and are marked as the last."""
        self._engine("train").train(self.copy(), training)

    def traceable(self, model: Module) -> Module:
        """A predictor's model with its resizing and NMS, as one module that a trace turns into a graph."""
        return self._engine("export").traceable(self.copy(), model)

    def _engine(self, name: str) -> Any:
        """That module of the adapter's engine. Both adapters have the same ones, imported on first use."""
        return import_module(f"ciou_plugin.{self.host}.engine.{name}")

    def copy(self) -> Any:
        """One whose `cfg` the caller may change."""
        new = object.__new__(type(self))
        vars(new).update(vars(self), cfg=copy.deepcopy(self.cfg))
        for remembered in ("detector", "summary", "text"):
            vars(new).pop(remembered, None)
        return new

    def _derived(self, method: str, *arguments: Any) -> Config:
        new = self.copy()
        new._origin = Config._derived, (self, method, *arguments)
        getattr(new, method)(*arguments)
        return new

    def _set_options(self, options: Options) -> None:
        for option in [options] if isinstance(options, str) else options:
            key, equals, text = option.partition("=")
            key = re.sub(r"\[(\d+)\]", r".\1", key)  # an item of a list may be written as in Python
            if isinstance(options, Mapping):  # a config file can hold neither paths nor NumPy's values
                value = str(options[option]) if isinstance(options[option], Path) else options[option]
                self._set_option(key, value.tolist() if hasattr(value, "tolist") else value, parse=False)
            elif equals:
                self._set_option(key, text, parse=True)
            else:
                raise UserError(f"The option '{key}' has no value: write each as KEY=VALUE.")
            self.option_keys += (key,)

    def _swap(self, swap: Swap) -> None:
        """It comes after the options and writes a whole loss or NMS, so it may replace what they have set."""
        before = self.values()
        remarks = self._apply(swap)
        after = self.values()
        self.changes += (*differences(before, after), *dict.fromkeys(remarks))
        replaced = before.items() - after.items()
        self.lost_options += tuple(key for key in self.option_keys if any(is_under(name, key) for name, _ in replaced))

    def _use_tta(self) -> None:
        self.tta = True

    def _fine_tune(self, weights: Path | None, epochs: int | None, batch_size: int | None) -> None:
        self.epochs, self.batch_size = epochs, batch_size
        if weights:
            self._set_option(self.keys["weights"], str(weights), parse=False)

    @property
    @abstractmethod
    def detector(self) -> DetectorSettings:
        """The losses, the NMS, the score threshold and the cap."""

    @property
    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def values(self) -> dict[str, str]:
        """Each setting that decides a result, by its dotted key, as Python source."""

    @abstractmethod
    def listed_weights(self, path: Path) -> str | None:
        """The address that the host's model zoo lists for this file of its own."""

    @abstractmethod
    def _set_option(self, key: str, value: Any, parse: bool) -> None:
        """Refuses a key that nothing would read. With `parse`, the value is text from a shell."""

    @abstractmethod
    def _apply(self, swap: Swap) -> list[str]:
        """Returns the remarks of `decide`."""

    @abstractmethod
    def _set_classes(self, classes: Sequence[str]) -> None: ...

    @abstractmethod
    def short_text(self, output: Path) -> str: ...

    @abstractmethod
    def _bases(self, path: Path) -> Iterator[Path]:
        """The files that this one names as its bases."""


def _relative_imports(path: Path) -> Iterator[Path]:
    """The files from which a config in Python imports by `from .name import`, in either host."""
    for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
        if isinstance(node, ast.ImportFrom) and node.level and node.module:
            yield path.parents[node.level - 1] / f"{node.module.replace('.', '/')}.py"
