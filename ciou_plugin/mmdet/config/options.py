"""Refusing an option that nothing reads. MMDetection would take any key, and drop such a one in silence."""

from collections.abc import Mapping

from mmengine import Config

from ciou_plugin.errors import UserError, did_you_mean
from ciou_plugin.mmdet.config.parts import DetectorParts, is_stock
from ciou_plugin.mmdet.config.reading import SETTINGS, settings

# The keys of a final test_cfg that the stock heads read although a config may leave them out.
OPTIONAL_TEST_KEYS = ("nms", "stock_nms", "nms_pre", "min_bbox_size", "score_thr", "max_per_img")


def _no_effect(key: str, reason: str, fix: str) -> UserError:
    return UserError(f"The option {key} would have no effect, as {reason}: {fix}")


def _unread(cfg: Config, key: str, ending: str, similar: str = "") -> UserError:
    meant = (f"did you mean {path}?" for path in settings(cfg) if path.endswith(f".{ending}"))
    fix = next(meant, similar or "give the setting's whole path, as the config nests it.")
    return _no_effect(key, "nothing reads that key", fix)


def check_key(cfg: Config, key: str) -> None:
    first, *rest = key.split(".")
    if first == "custom_imports":
        raise _no_effect(key, "it comes too late", "put it in the config file.")
    if first not in SETTINGS:
        raise _unread(cfg, key, key, did_you_mean(first, SETTINGS, cutoff=0.6))
    if first in ("val_evaluator", "test_evaluator") and rest and rest[-1] not in ("ann_file", "classwise"):
        raise _no_effect(key, "ciou scores with its own evaluator", "drop it.")
    if first in ("val_dataloader", "test_dataloader") and key.endswith(".indices"):
        raise _no_effect(key, "ciou scores every image", "name a smaller file with `val_annotations`.")
    # These two are plain dicts, which no constructor checks.
    node = cfg.model if key.startswith(("model.test_cfg.", "model.train_cfg.")) else None
    while rest and isinstance(node, Mapping) and rest[0] in node:
        node = node[rest.pop(0)]
    if rest and isinstance(node, Mapping):
        new, *under = rest
        if fix := did_you_mean(new, node, cutoff=0.8):
            raise UserError(f"The option {key} names no setting {new}: {fix}")
        if "rcnn" in node:  # two-stage detectors keep every setting under a stage
            raise _unread(cfg, key, ".".join(["rcnn", *rest]))
        if new in ("rpn", "rcnn"):
            raise _unread(cfg, key, ".".join(under))
    _check_test_key(cfg, key)


def _check_test_key(cfg: Config, key: str) -> None:
    """A key that is new to the final `test_cfg` must be a known one, unless a class of the user's may read it."""
    parts, (path, _, name) = DetectorParts(cfg), key.rpartition(".")
    if not (parts.heads and parts.test_cfg.settings) or path != parts.test_cfg.path:
        return
    if name == "max_per_img" and not parts.head.family.capped:
        raise _no_effect(key, "this head has no cap", f"set {path}.nms.max_num.")
    is_known = name in (*parts.test_cfg.settings, *OPTIONAL_TEST_KEYS) or "mask" in name
    if not is_known and all(is_stock(part.cls) for part in parts.owners + parts.heads):
        raise _unread(cfg, key, f"nms.{name}", f"did you mean {path}.score_thr?" * name.startswith("score"))
