"""What the rest of the adapter needs from a config, in either format."""

import math
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import detectron2
import torch

from ciou_plugin.detectron2.config.parts import OWN_ARGUMENTS, Head, report
from ciou_plugin.detectron2.config.reading import ZOO, ZOO_FOLDER
from ciou_plugin.errors import UserError, as_user_error, did_you_mean
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.config import Config, Options, Summary
from ciou_plugin.hosts.detector import DetectorSettings
from ciou_plugin.hosts.keys import differences
from ciou_plugin.hosts.schedule import Rescaling, new_rate
from ciou_plugin.hosts.swap import Swap, decide
from ciou_plugin.progress import note

IMAGE_FORMAT = re.compile(r"^INPUT\.FORMAT$|mapper\.image_format$")
RAW_FORMATS = ("None", "'RGBA'", "'RGBX'", "'CMYK'", "'I'", "'I;16'", "'F'")  # which 8-bit RGB cannot give


class Detectron2Config(Config):
    """A config in either format. It remembers what was set in it, to be written as a short file on its base."""

    host, zoo = "detectron2", ZOO_FOLDER
    not_for_training = re.compile(
        r"MODEL\.CIOU\.NMS\.|MODEL\.\S*_TEST |TEST\.(AUG|DETECTIONS)"  # of a YAML config, and then of a LazyConfig
        r"|model\.(\S*\.)?(nms[. ]|test_\w+ |max_detections_per_image )"
    )
    edits: Mapping[str, Any] = {}  # replaced and never changed, as copies share it

    def setting(self, name: str, default: Any = None) -> Any:
        """The value of one of `keys`. `default` stands for a setting that this config or its format lacks."""
        with self._reading():
            value = self.get(self.keys[name]) if name in self.keys else None
        return default if value is None else value

    def _reading(self) -> AbstractContextManager[None]:
        return as_user_error(f"Detectron2 cannot use {self.source}", "fix the config or its options")

    def set(self, key: str, value: Any) -> None:
        if self._show(self.get(key)) != self._show(value):
            self._put(key, value)
            self.edits = {**self.edits, key: value}

    def base_as_seen_from(self, output: Path) -> str:
        if recipes.name_of(self.path):
            return recipes.PREFIX + self.path.stem
        return self.source if self.source.startswith(ZOO) else self.path_from(output)

    def written_values(self) -> dict[str, Any]:
        """The edits, and all that our classes read, which a later recipe must not change."""
        keys = [head.key(name) for head in self.heads() if head.is_ours for name in OWN_ARGUMENTS]
        return dict(self.edits) | {key: self.get(key) for key in keys if self.get(key) is not None}

    def prepare(self, classes: Sequence[str], device: str) -> None:
        """Set what the data and the machine decide."""
        self.set(self.keys["device"], device)
        self._set_classes(classes)

    def fit_schedule(self, images: int) -> None:
        """Apply `epochs` and `batch_size`, for that many training images, and say what was set."""
        keys = self.keys
        if batch := self.batch_size:
            reason = f"`batch_size` {batch} leaves the learning rate as it is given."
            if not self.has_option(keys["rate"]) and (rate := self.setting("rate")) is not None:
                optimizer = str(self.setting("optimizer", "SGD"))
                rate, reason = new_rate(rate, optimizer, batch, [self.setting("batch_size")])
                self.set(keys["rate"], rate)
            self.set(keys["batch_size"], batch)
            note(reason)
        if self.epochs:
            before, epoch = self.values(), math.ceil(images / self.setting("batch_size"))
            scale = Rescaling(self.setting("max_iter"), self.epochs, epoch)
            values = {keys["max_iter"]: scale.new, **self.rescaled_rates(scale)}
            for name in filter(self.setting, ("eval_period", "checkpoint_period")):
                values[keys[name]] = scale.interval(self.setting(name))
            for key, value in values.items():
                if not self.has_option(key):
                    self.set(key, value)
            note("\n  ".join([str(scale), *differences(before, self.values())]))

    @cached_property
    def detector(self) -> DetectorSettings:
        with self._reading():
            return replace(report(self.heads()), problems=tuple(self.problems()))

    @cached_property
    def summary(self) -> Summary:
        from ciou_plugin.detectron2.engine.checkpoints import BY_ENDINGS
        from ciou_plugin.detectron2.engine.data import catalog_classes, catalog_sources
        from ciou_plugin.hosts.checkpoints import path_or_address

        device, weights = self.setting("device") or "cuda", self.setting("weights")
        seed, folder = self.setting("seed", -1), self.setting("output_dir")
        val = catalog_sources(self.setting("test_sets", ()))
        return Summary(
            iou_types=("bbox", "segm") if self.setting("masks") else ("bbox",),
            train=catalog_sources(self.setting("train_sets", ())),
            val=val[0] if len(val) == 1 else None,
            classes=catalog_classes(self.setting("test_sets", ())),
            raw_pixels=any(value in RAW_FORMATS for key, value in self.values().items() if IMAGE_FORMAT.search(key)),
            seed=seed if seed >= 0 else None,
            work_dir=None if folder in (None, "./output") else Path(folder),
            device="cpu" if device.startswith("cuda") and not torch.cuda.is_available() else device,
            versions={"detectron2": detectron2.__version__, "torch": str(torch.__version__)},
            initial_weights=(path_or_address(weights.removesuffix(BY_ENDINGS)),) if weights else (),
        )

    def _set_option(self, key: str, value: Any, parse: bool) -> None:
        with as_user_error(f"The option {key}={value} cannot be applied", "give a value of the type that the key has"):
            if not self._has_key(key):
                fix = did_you_mean(key, self.values(), "check its spelling.")
                raise UserError(f"{self.path.name} has no key {key}: {fix}")
            self._merge(key, value, parse)

    def _set_options(self, options: Options) -> None:
        """Detectron2's own keys for the two thresholds must not go unread when an option sets them."""
        super()._set_options(options)
        with self._reading():
            heads = self.heads()
        if not heads or (head := heads[-1]).role == "rpn":
            return
        section = head.key("test_score_thresh").rpartition(".")[0]
        for key in self.option_keys:
            name = key.rpartition(".")[2]
            if name in ("SCORE_THRESH_TEST", "NMS_THRESH_TEST") and f"{section}.{name}" not in self.option_keys:
                raise UserError(f"The option {key} would have no effect on this model: set {section}.{name}.")
        if head.nms and self._options_for_stock_nms(head.key("nms")):
            head.set_nms(replace(head.nms, iou_threshold=head.get("test_nms_thresh")))

    def _options_for_stock_nms(self, nms_key: str) -> list[str]:
        """Those that set the stock NMS's threshold, unless another gives ours its own."""
        if f"{nms_key}.iou_threshold".lower() in map(str.lower, self.option_keys):
            return []
        return [key for key in self.option_keys if key.lower().endswith(("nms_thresh_test", "test_nms_thresh"))]

    def _apply(self, swap: Swap) -> list[str]:
        with self._reading():
            before = report(heads := self.heads())  # `detector` would remember the state before the swap
        changes = decide(before, swap, self.option_keys)
        for head in heads:  # a cascade's stages all hold the final NMS
            nms = None if head.role == "rpn" else changes.nms.get(heads[-1].key("nms"))
            head.swap(changes.losses.get(head.loss_key), nms)
        for key, value in changes.values.items():
            self.set(key, value)
        for was, now in zip(before.losses, self.detector.losses, strict=True):
            if was.rpn and was.key not in changes.losses and was.loss != now.loss:
                raise UserError(
                    "In a YAML config all losses share their settings, so this would also change the loss at "
                    f"{was.key}: give the RPN the same loss as the head, or smooth_l1."
                )
        final = self.detector.final  # the options for one NMS are lost where the other now runs
        if final and final.ours is None:
            for_ours = [key for key in self.option_keys if key.startswith(f"{final.key}.")]
            self.lost_options += tuple(key for key in for_ours if not key.lower().endswith(("max_num", "enabled")))
        elif final and final.ours and final.ours.iou_threshold != final.stock_threshold:
            self.lost_options += tuple(self._options_for_stock_nms(final.key))
        return changes.remarks

    def _set_classes(self, classes: Sequence[str]) -> None:
        for key in self.class_count_keys():
            self.set(key, len(classes))

    def listed_weights(self, path: Path) -> str | None:
        from detectron2 import model_zoo

        with suppress(RuntimeError):  # it lists none
            return model_zoo.get_checkpoint_url(path.relative_to(self.zoo).as_posix())
        return None

    def _has_key(self, key: str) -> bool:
        return key in self.values()

    def _show(self, value: Any) -> str:
        return repr(value)

    @abstractmethod
    def get(self, key: str, default: Any = None) -> Any: ...

    @abstractmethod
    def _put(self, key: str, value: Any) -> None: ...

    @abstractmethod
    def _merge(self, key: str, value: Any, parse: bool) -> None:
        """Set an option's value, as Detectron2's own tools would."""

    @abstractmethod
    def class_count_keys(self) -> list[str]:
        """The keys that say how many classes of object there are. The first is one that the model reads."""

    @abstractmethod
    def heads(self) -> Sequence[Head]: ...

    @abstractmethod
    def problems(self) -> Iterator[str]:
        """The settings of ours that the model would ignore."""

    @abstractmethod
    def rescaled_rates(self, scale: Rescaling) -> dict[str, Any]:
        """The settings of the warm-up and the decay, for a run of another length."""
