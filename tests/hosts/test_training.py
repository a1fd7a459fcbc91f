import math

import pytest
import torch

from ciou_plugin.errors import Diverged
from ciou_plugin.files import write_stored
from ciou_plugin.hosts.training import HISTORY, LASTING, Training


def training_in(folder, amp=False, **history):
    write_stored(folder / HISTORY, {"validations": [], **history})
    return Training(folder, None, None, (), 0, "cpu", None, lambda *progress: None, amp=amp)


def test_only_a_lasting_overflow_ends_a_run_in_mixed_precision(tmp_path):
    def steps(losses, amp, total=100):
        training, model = training_in(tmp_path, amp), torch.nn.Module()
        return [training.step(at, total, {"loss": loss}, model) for at, loss in enumerate(losses, 1)]

    assert steps([1, math.inf] * LASTING, True) == [True, False] * LASTING
    with pytest.raises(Diverged, match=rf"iteration {LASTING + 1},.*without `amp`"):
        steps([1] + [math.nan] * LASTING, True)
    with pytest.raises(Diverged, match="no weight has been updated"):
        steps([math.nan] * 3, True, total=3)
    with pytest.raises(Diverged, match="iteration 2,"):
        steps([1, math.inf], False)


def test_a_resumed_run_replaces_the_history_of_the_lost_steps(tmp_path):
    training = training_in(tmp_path, steps=[{"iteration": at, "loss": 9} for at in (1, 2, 3)])
    training.step(2, 4, {"loss": 1}, None)
    assert [(entry["iteration"], entry["loss"]) for entry in training.history["steps"]] == [(1, 9), (2, 1)]


@pytest.mark.parametrize(("aps", "best"), [([], None), ([0.1, 0.2], None), ([None, 0.2, 0.2], 2)])
def test_the_latest_validation_is_the_best_only_if_it_beats_all_others(aps, best, tmp_path):
    validations = [{"iteration": at, "bbox": {"AP": ap}} for at, ap in enumerate(aps, 1)]
    assert training_in(tmp_path, validations=validations).earlier_best() == (best and validations[best - 1])
