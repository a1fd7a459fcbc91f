"""What both hosts' checkpoints share: a work folder's last and best, classes with no names, and initial weights."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.errors import UserError
from ciou_plugin.files import write_text
from ciou_plugin.progress import note

POINTER = "last_checkpoint"
BEST = "model_best"  # Detectron2's name. MMEngine's begin with "best_"
_HEADS = ("bbox_head.", "mask_head.", "roi_head.", "rpn_head.", "head.", "roi_heads.", "proposal_generator.")
# No prediction depends on these: losses, auxiliary heads, teachers, DINO's denoising, and an ImageNet classifier.
_FOR_TRAINING = re.compile(r"(^|[._])(loss|aux|auxiliary|teacher|dn|segm_branch)[._]|^backbone\.(fc|head|linear)\.")
_LEARNT = (".weight", ".bias", ".running_mean", ".running_var")  # buffers in a frozen batch norm


def mark_last(work_dir: Path, checkpoint: Path) -> None:
    """Call this only once `checkpoint` is whole."""
    write_text(work_dir / POINTER, str(checkpoint.resolve()))


def find_last(work_dir: Path) -> Path | None:
    pointer = work_dir / POINTER
    if not pointer.exists():
        return None
    named = work_dir / pointer.read_text(encoding="utf-8").strip()
    beside = work_dir / named.name  # where it is if the folder was moved or copied
    return beside if beside.exists() else named


def find_best(work_dir: Path) -> Path | None:
    """Of several, which a config keeps for several metrics, the one by box AP or else the first."""
    found = sorted([*work_dir.glob("best_*.pth"), *work_dir.glob(f"{BEST}.pth")])
    return min(found, key=lambda path: not re.search("bbox_m?AP_(epoch|iter)", path.name), default=None)


def path_or_address(weights: str) -> Path | str:
    return weights if "://" in weights else Path(weights).expanduser().absolute()


def classes_of_unnamed(path: Path, own: Sequence[str], count: int | None, given: Sequence[str]) -> Sequence[str]:
    """For a checkpoint with no class names, from the config's `own` names and class `count`, and the data's names.

    A COCO model keeps COCO's order on data that share its classes, so one that they spell otherwise is then
    refused by name. The data's order is taken only where no shared name speaks against it.
    """
    shared = {row: at for row, at in enumerate(match_names(given, own)) if at is not None}
    if len(given) == count and len(shared) < count:
        keeps_own = any(row != at for row, at in shared.items())
    else:
        keeps_own = 2 * len(shared) > len(given) or not given
    if keeps_own and len(own) == count:
        return own
    if given:
        note(f"{path.name} holds no class names, so its labels are taken to be {listed(given)}, in the data's order.")
    return given or [str(label) for label in range(count or 0)]


class Fit(NamedTuple):
    """How a checkpoint's tensors went into a model, by their keys."""

    parameters: Collection[str]  # all of the model's
    missing: Collection[str]
    unused: Collection[str]
    reshaped: Collection[str]  # both have them, in different shapes


def other_model(name: object, evidence: str) -> UserError:
    return UserError(f"{name} belongs to another model ({evidence}): give the config that it was trained with.")


def check_whole(name: object, fit: Fit, exact: tuple[str, ...]) -> None:
    """For predicting and resuming. The hosts only warn of a misfit, and then score a partly random model.

    In the parts whose keys begin with `exact`, a layer too many would change the results as well.
    """
    for key in fit.reshaped:
        if "cls" in key or "conv_logits" in key:
            raise UserError(
                f"{name} was trained on another number of classes (its {key} has another shape): "
                "give the data that it was trained for, or train on these classes first."
            )
        raise other_model(name, f"its {key} has another shape")
    missing, unused = ([key for key in keys if not _FOR_TRAINING.search(key)] for keys in (fit.missing, fit.unused))
    if missing := [key for key in missing if key in fit.parameters or key.endswith(_LEARNT)]:
        raise other_model(name, f"it lacks {len(missing)} tensors, such as {missing[0]}")
    for key in (unused := [key for key in unused if key.endswith(".weight")]):
        if key.startswith(exact) and not re.search(r"\.(mask|keypoint)_head\.", key):  # boxes are right without those
            raise other_model(name, f"the model has no place for {key}")
    if unused:
        note(f"The model does not use {len(unused)} of the layers in {name}, such as {unused[0]}.")


def check_initial_weights(name: str, fit: Fit, backbone: str) -> None:
    """They may be a backbone alone, or have other classes or one head more or less, but not be another detector's.

    `backbone` is how the backbone's keys begin.
    """
    refusal = partial(other_model, name)
    fresh = [key for key in fit.parameters if key in fit.missing or key in fit.reshaped]
    if len(fresh) == len(fit.parameters):
        raise refusal("the model has none of its tensors")
    size, lacking, spare, reshaped = (
        [key for key in keys if key.startswith(backbone)] for keys in (fit.parameters, fresh, fit.unused, fit.reshaped)
    )
    if len(reshaped) > 1:  # the first layer alone may differ, for images with other bands
        raise refusal(f"its {reshaped[0]} has another shape")
    if 4 * len(lacking) > len(size):
        raise refusal(f"its backbone lacks {len(lacking)} of the model's {len(size)} tensors, such as {lacking[0]}")
    if 4 * len(spare := [key for key in spare if key.endswith(".weight")]) > len(size):
        raise refusal(f"its backbone has {len(spare)} layers more, such as {spare[0]}")
    foreign = [key for key in (*fit.unused, *fit.reshaped) if key.startswith(_HEADS)]
    if len(foreign) > 4 and 2 * (len(fresh) - len(lacking)) > len(fit.parameters) - len(size):
        raise refusal(f"its heads are not the model's, such as {foreign[0]}")
    for keys, reason in (
        (fit.reshaped, "have another shape there, as with another number of classes"),
        ([key for key in fresh if key not in fit.reshaped], "are not in it"),
    ):
        if layers := list(dict.fromkeys(key.rpartition(".")[0] or key for key in keys)):
            note(f"Starting from {name}. These layers {reason}, and start afresh: {listed(layers)}.")
