import json

from ciou_plugin import load_config
from ciou_plugin.engine.detector import Detector
from ciou_plugin.engine.scoring import score_detector
from ciou_plugin.hosts.swap import Swap

NOTHING = Swap()


def changed(source, options=(), swap=NOTHING):
    """A config with options and then a swap, which is not yet checked."""
    return load_config(source, options).swapped(**vars(swap))


def scored(config, checkpoint, val):
    return score_detector(Detector(config, checkpoint), val)


def read_history(work_dir):
    """A run's validations, in order."""
    return json.loads((work_dir / "history.json").read_text())["validations"]
