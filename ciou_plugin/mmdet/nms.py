"""`ClusterNMS`, the NMS type that configs name."""

from collections.abc import Mapping
from typing import Any

from ciou_plugin.errors import UserError
from ciou_plugin.ops.inputs import remembered
from ciou_plugin.ops.options import NMSOptions

SETTINGS = tuple(NMSOptions().keywords())
PLUMBING = ("type", "_scope_", "_delete_", "split_thr")  # keys of the config system and of mmcv that change no result


class ClusterNMS:
    """What `nms=dict(type="ClusterNMS", ...)` names. It takes the keywords of `cluster_nms`."""

    def __init__(self, *positional: object, **settings: Any) -> None:
        if positional:  # mmcv's own batched_nms calls its `type` with boxes and scores
            raise UserError(
                "ClusterNMS was called by mmcv's own batched_nms, which drops labels and merged boxes: call "
                "ciou_plugin.mmdet.install(module_name) for the module that runs this NMS."
            )
        if unknown := [key for key in settings if key not in SETTINGS]:
            raise UserError(
                f"ClusterNMS has no setting {unknown[0]!r}: choose from {', '.join(SETTINGS)}, and write "
                "_delete_=True in the nms dict if the key comes from a base config."
            )
        if settings.get("max_num") == -1:  # mmcv's way to say that there is no limit
            settings["max_num"] = None
        self.options = NMSOptions(**settings)


NAMES = ("ClusterNMS", "ciou_plugin.mmdet.ClusterNMS", "ciou_plugin.mmdet.nms.ClusterNMS", ClusterNMS)
_remembered_nms = remembered(ClusterNMS)


def is_ours(nms_cfg: Mapping[str, Any] | None) -> bool:
    return nms_cfg is not None and nms_cfg.get("type") in NAMES


def options_of(nms_cfg: dict[str, Any]) -> NMSOptions:
    """Heads copy their config for every image, so settings are checked once for each value, not each object."""
    return _remembered_nms({key: value for key, value in dict.items(nms_cfg) if key not in PLUMBING}).options
