import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.hosts.schedule import Rescaling, new_rate


@given(st.integers(1, 400), st.integers(1, 8000), st.integers(0, 3000))
def test_a_schedule_keeps_its_order_at_any_length(epochs, epoch, warm_up):
    scale = Rescaling(90_000, epochs, epoch, warm_up)
    points = [scale.point(each) for each in (0, warm_up / 2, warm_up, warm_up + 1, 60_000, 80_000)]
    assert points == sorted(points) and points[0] == 0 and points[2] == scale.warm_up <= warm_up
    assert scale.warm_up <= max(scale.new / 5 + 0.5, 2)
    steps = scale.milestones([60_000, 80_000])
    assert steps == sorted(set(steps)) and all(scale.warm_up < step < scale.new for step in steps)


def test_the_configs_own_length_changes_nothing():
    scale = Rescaling(90_000, 12, 7500, 1000)
    assert (scale.warm_up, scale.milestones([60_000, 80_000]), scale.interval(5000)) == (1000, [60_000, 80_000], 5000)


@pytest.mark.parametrize(
    ("optimizer", "batch", "rate"),
    [("SGD", 1, 0.01), ("SGD", 2, 0.02), ("SGD", 8, 0.02), ("SGD", 32, 0.04), ("AdamW", 64, 0.04)],
)
def test_the_rate_follows_a_batch_outside_the_configs_own(optimizer, batch, rate):
    found, reason = new_rate(0.02, optimizer, batch, (2, 16))
    assert found == pytest.approx(rate) and f"{rate:g}" in reason
