import math

import pytest

from ciou_plugin.engine.monitor import LASTING, TrainingMonitor
from ciou_plugin.errors import Diverged


def steps(losses, mixed_precision, total=100):
    monitor = TrainingMonitor(None, None, (), lambda *progress: None)
    return [monitor.step(at, total, {"loss": loss}, mixed_precision) for at, loss in enumerate(losses, 1)]


def test_only_a_lasting_overflow_ends_a_run_in_mixed_precision():
    assert steps([1, math.inf] * LASTING, True) == [True, False] * LASTING
    with pytest.raises(Diverged, match=rf"iteration {LASTING + 1},.*without `amp`"):
        steps([1] + [math.nan] * LASTING, True)
    with pytest.raises(Diverged, match="no weight has been updated"):
        steps([math.nan] * 3, True, total=3)
    with pytest.raises(Diverged, match="iteration 2,"):
        steps([1, math.inf], False)
