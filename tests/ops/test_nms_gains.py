"""What the recipes' NMS gains on four real detectors, at the same threshold and cap as the alternatives."""

import numpy as np
import pytest

from ciou_plugin.ops.options import RECIPE_NMS, plain_nms
from tools.benchmarks.boxes import DETECTORS


@pytest.mark.host("mmdet")
def test_recipes_rule_beats_stock_and_soft_nms_on_each_detector(data):
    from ciou_plugin.evaluation.metrics import evaluate
    from ciou_plugin.experiments.tune.search import SOFT
    from tools.nms_table import figures, replay_of

    gains = []
    for name, detector in DETECTORS.items():
        replay = replay_of(data, name)
        results = [replay.results(each) for each in (RECIPE_NMS, plain_nms(detector.iou_threshold), *SOFT)]
        assert all(each.scores.min() >= np.float32(detector.score_threshold) for each in results)
        ours, stock, *soft = (figures(evaluate(each, "bbox")) for each in results)
        assert (ours[:2] > stock[:2]).all() and ours[2] > stock[2] - 0.001, name  # on BCCD, the best F1 is level
        assert ours[0] > max(each[0] for each in soft), name
        gains.append(ours[0] - stock[0])
    assert np.mean(gains) > 0.0134
