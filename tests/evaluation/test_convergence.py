import pytest
from scipy import stats

from ciou_plugin.evaluation.convergence import arrival, delay

SLOW = [{100: 0.1, 200: 0.3, 300: 0.5}, {100: 0.2, 200: 0.6, 300: 0.3}, {100: 0.0, 200: 0.2, 300: 0.4}]


def test_a_run_arrives_where_its_curve_first_crosses_the_target():
    found = arrival(SLOW, 0.4)
    assert found.per_seed == pytest.approx((250, 150, 300))
    assert found.interval == pytest.approx(tuple(stats.ttest_1samp(found.per_seed, 0).confidence_interval()))
    sooner = arrival([{at - 50: value for at, value in curve.items()} for curve in SLOW], 0.4)
    assert delay(found, sooner).per_seed == pytest.approx((-50,) * 3)


def test_a_seed_that_never_arrives_is_not_averaged_away():
    found = arrival([*SLOW, {}], 0.45)
    assert (found.per_seed[2:], found.mean, found.interval) == ((None, None), None, None)
    assert delay(found, found) is None


def test_a_run_that_starts_above_the_target_gives_only_a_bound():
    found = arrival(SLOW, 0.15)
    assert (found.at_most, found.interval, delay(arrival(SLOW, 0.4), found)) == (True, None, None)
