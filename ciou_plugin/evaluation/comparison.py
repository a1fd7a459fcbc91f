"""`comparison.json`: which results are compared with which. A report follows from it, with no host and no training."""

from pathlib import Path
from typing import Literal

import msgspec

from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.data.records import IouType
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.results import Results, read_results

FILE_NAME = "comparison.json"
CONVENTIONS = ("box_format", "image_ids", "category_ids")


class RunFiles(msgspec.Struct, frozen=True):
    """One set of detections. Paths are relative to the comparison's folder, or absolute."""

    seed: int | None
    results: str
    history: str | None = None
    diverged: str | None = None  # why it has no results, if its training turned NaN
    foreign: bool | None = None  # the file may come from another program, and cover only some of the images

    def __post_init__(self) -> None:
        if self.foreign is None:
            msgspec.structs.force_setattr(self, "foreign", self.seed is None)


class Setup(msgspec.Struct, frozen=True):
    """One model under one NMS, over all seeds. Runs at the same position in two setups are a pair."""

    model: str
    nms: str | None
    runs: tuple[RunFiles, ...]
    config: str | None = None

    @property
    def name(self) -> str:
        return f"{self.model}, {self.nms}" if self.nms else self.model

    @property
    def diverged(self) -> int:
        return sum(run.diverged is not None for run in self.runs)


class Contrast(msgspec.Struct, frozen=True):
    """A question: is the candidate better than the baseline? Both are positions among the setups."""

    topic: Literal["Loss", "NMS", "Loss and NMS", "Results"]
    baseline: int
    candidate: int


class Validation(msgspec.Struct, frozen=True):
    """The images on which every run was scored."""

    annotations: str
    images: str | None
    classes: tuple[str, ...]
    fingerprint: str | None  # None where only the annotations were at hand

    @classmethod
    def of(cls, dataset: Dataset, images: Path | None, images_checked: bool = True) -> "Validation":
        annotations, folder = str(dataset.path.resolve()), str(images.resolve()) if images else None
        return cls(annotations, folder, dataset.classes, fingerprint(dataset) if images_checked else None)


class Scoring(msgspec.Struct, frozen=True):
    """How the runs are judged. A finished comparison can be judged again in another way."""

    group_pattern: str | None = None
    max_dets: int | None = None  # None follows the data
    score_threshold: float | None = None  # of the operating point; None takes each run's best F1
    whole_split: bool = False  # the user vouches that every results file was made on all the images
    box_format: str | None = None  # these three say how other programs' results files are written
    image_ids: str | None = None
    category_ids: str | None = None

    def read(self, run: RunFiles, folder: Path, dataset: Dataset, masks: bool | None = None) -> Results:
        if run.diverged:
            return read_results([], dataset, ours=True)
        conventions = {name: getattr(self, name) for name in CONVENTIONS}
        return read_results(folder / run.results, dataset, masks=masks, ours=not run.foreign, **conventions)


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    format: Literal[1] = 1
    title: str
    validation: Validation
    iou_types: tuple[IouType, ...]
    setups: tuple[Setup, ...] = msgspec.field(name="arms")
    contrasts: tuple[Contrast, ...]
    facts: dict[str, str]  # versions and whatever else fixes the results
    scoring: Scoring = Scoring()
    remarks: tuple[str, ...] = ()  # what a reader must know to weigh the verdicts
    precision: float | None = None  # the half-width in AP, as a fraction, for which seeds were added

    @classmethod
    def read(cls, folder: Path) -> "Comparison":
        path = folder / FILE_NAME
        try:
            return msgspec.json.decode(path.read_bytes(), type=cls)
        except FileNotFoundError:
            advice = "give a config, or repeat the command that started this one"
            raise UserError(f"{folder} holds no finished comparison: {advice}.") from None
        except msgspec.DecodeError as error:
            raise UserError(f"{path} cannot be read ({error}): repeat the command that wrote it.") from None
