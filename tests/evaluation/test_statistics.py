from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Detections, Source
from ciou_plugin.evaluation.bootstrap import (
    class_scores,
    mean_of_classes,
    precision_curves,
    resample_counts,
    resample_dataset,
    units,
)
from ciou_plugin.evaluation.interval import Difference, difference, holm, next_seed_count, seeds_for, seeds_needed
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.mistakes import mistakes_per_image
from ciou_plugin.evaluation.results import collect, read_results
from tests.evaluation.simulated import noisy_detections, simulated_rows

# The deviations of a method's quality between seeds and between images.
NOISES = {"seeds": (0.3, 0.0), "both": (0.08, 0.4), "images": (0.0, 0.8)}


@pytest.fixture(scope="module")
def dataset(shapes):
    return read_dataset(Source(shapes / "val.json"))


def on_all_images(matches, metric):
    return mean_of_classes(class_scores(matches, resample_counts(matches.objects.shape[1], 0))[metric])[0]


@pytest.mark.parametrize("kind", ["bbox", "segm"])
def test_the_unresampled_values_are_cocos_on_real_results_with_crowds(data, kind):
    folder = data / "cocoapi"
    dataset = read_dataset(Source(folder / "instances_val2014_100.json"), masks=True, check_images=False)
    results = read_results(folder / f"instances_val2014_fake{kind}100_results.json", dataset)
    expected = evaluate(results, kind).summary
    whole, *sizes = match(results, kind, by_size=True)
    found = {metric: on_all_images(whole, metric) for metric in ("AP", "AP75", "AR100")}
    found |= {metric: on_all_images(each, "AP") for metric, each in zip(("APs", "APm", "APl"), sizes, strict=True)}
    found["AP50"] = precision_curves(whole)[0].mean()
    assert dataset.objects.crowd.any()
    assert found == pytest.approx({metric: expected[metric] for metric in found}, abs=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_a_resample_scores_as_a_data_set_of_those_copies_does(dataset, seed):
    rng = np.random.default_rng(seed)
    found = [each._replace(scores=rng.random(len(each.scores))) for each in noisy_detections(dataset, seed, 0.08)]
    counts = resample_counts(len(found), 1, seed)
    drawn = np.repeat(np.arange(len(found)), counts[1])
    rows = [np.flatnonzero(dataset.objects.image == image) for image in drawn]
    columns = {
        name: getattr(dataset.objects, name)[np.concatenate(rows)] for name in ("labels", "boxes", "areas", "crowd")
    }
    objects = replace(dataset.objects, image=np.repeat(np.arange(len(drawn)), list(map(len, rows))), **columns)
    copies = replace(dataset, objects=objects)
    expected = evaluate(collect(copies, [found[image] for image in drawn]), "bbox").summary

    [matches] = match(collect(dataset, found), "bbox")
    for metric, values in class_scores(matches, counts).items():
        assert mean_of_classes(values)[1] == pytest.approx(expected[metric], abs=1e-12)


def test_no_detections_score_zero_and_miss_every_object(dataset):
    nothing = [Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))] * len(dataset.images)
    [matches] = match(collect(dataset, nothing), "bbox")
    assert on_all_images(matches, "AP") == 0
    assert mistakes_per_image(matches, 0).tolist() == np.bincount(dataset.objects.image).tolist()


def test_mistakes_are_counted_on_the_image_that_has_them(dataset):
    found = [Detections(*(column[::3] for column in each[:3])) for each in noisy_detections(dataset, 0, 0.0)]
    found[4] = Detections(*(column[2:] for column in found[4][:3]))
    [matches] = match(collect(dataset, found), "bbox")
    assert mistakes_per_image(matches, 0) == pytest.approx(2 * (np.arange(len(found)) == 4))


def test_with_no_variation_between_images_the_interval_is_the_paired_t_interval():
    baseline, candidate = np.array([0.40, 0.42, 0.39, 0.44]), np.array([0.41, 0.45, 0.40, 0.44])
    found = difference(np.tile(baseline[:, None], 50), np.tile(candidate[:, None], 50), images=100)
    assert (found.low, found.high) == pytest.approx(tuple(stats.ttest_rel(candidate, baseline).confidence_interval()))
    assert found.p == pytest.approx(stats.ttest_rel(candidate, baseline).pvalue)


def test_seeds_that_agree_by_luck_are_no_surer_than_the_images_make_their_mean():
    gaps = 0.01 + np.c_[[0, 0], np.random.default_rng(0).normal(0, 0.007, (2, 2000))]
    found = difference(np.zeros_like(gaps), gaps, images=1000)
    assert found.high - found.mean == pytest.approx(1.96 * 0.007 / 2**0.5, rel=0.05)


def test_copies_of_an_image_in_one_group_are_worth_one_image(dataset):
    [matches] = match(collect(dataset, noisy_detections(dataset, 0, 0.1)), "bbox")
    frames = replace(dataset, groups=np.arange(len(dataset.groups)) // 4)
    counts = resample_dataset(frames)
    assert (counts == np.repeat(resample_counts(3), 4, axis=1)).all()
    assert (units(dataset, matches), units(frames, matches)) == (12, 3)


def test_holm_multiplies_each_p_by_the_number_that_remain():
    family = [Difference(1, 0, 2, "better", (), p, None, 0) if p else None for p in (0.04, 0.01, None, 0.03)]
    assert [each and (each.p, each.verdict) for each in holm(family)] == [
        (0.06, "no clear difference"),
        (0.03, "better"),
        None,
        (0.06, "no clear difference"),
    ]


def test_seeds_that_agree_do_not_hide_the_choice_of_images():
    resampled = 0.01 + np.r_[0, np.random.default_rng(0).normal(0, 0.02, 2000)]
    found = difference(np.zeros((5, 2001)), np.tile(resampled, (5, 1)), images=1000)
    assert found.high - found.mean == pytest.approx(1.96 * 0.02, rel=0.05)
    assert found.verdict == "no clear difference"


def test_equal_runs_do_not_differ_and_one_image_says_nothing():
    values = np.random.default_rng(0).random((3, 20))
    assert difference(values, values, images=10).verdict == "no clear difference"
    assert difference(values, values + 0.1, images=1) is None


def declared(trials, seeds, noise, planted=0.0):
    rng = np.random.default_rng([seeds, list(NOISES).index(noise)])
    return [simulated_rows(rng, seeds, *NOISES[noise], [planted])[0].verdict for _ in range(trials)]


def test_about_one_in_twenty_comparisons_of_equal_methods_declares_a_difference():
    verdicts = [verdict for seeds in (2, 3) for noise in NOISES for verdict in declared(100, seeds, noise)]
    assert 0.02 <= 1 - verdicts.count("no clear difference") / len(verdicts) <= 0.07


@pytest.mark.parametrize(("planted", "verdict"), [(0.6, "better"), (-0.6, "worse")])
def test_a_planted_difference_is_found_with_its_sign(planted, verdict):
    assert declared(30, 3, "both", planted).count(verdict) >= 27


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_false_differences_are_rare_whatever_the_source_of_noise(seeds, noise):
    rate = 1 - declared(1000, seeds, noise).count("no clear difference") / 1000
    print(f"\n{seeds} seeds, noise from {noise}: {rate:.1%} false differences")
    assert 0.01 <= rate <= 0.07


def test_a_planted_difference_is_found_among_six_rows():
    rng = np.random.default_rng(0)
    tables = [simulated_rows(rng, 5, *NOISES["both"], [0, 0, 0.6, 0, 0]) for _ in range(20)]
    assert sum(rows[2].verdict == "better" for rows in tables) >= 18


@pytest.mark.slow
@pytest.mark.parametrize("noise", NOISES)
@pytest.mark.parametrize("seeds", [2, 3, 5])
def test_false_differences_are_rare_among_six_equal_rows(seeds, noise):
    rng = np.random.default_rng([6, seeds, list(NOISES).index(noise)])
    trials = 3000 if noise == "seeds" else 500  # there the rate is near 5%, and 500 would leave an error of 1%
    tables = [simulated_rows(rng, seeds, *NOISES[noise], [0] * 5) for _ in range(trials)]
    rate = np.mean([any(row.verdict != "no clear difference" for row in rows) for rows in tables])
    print(f"\nSix rows, {seeds} seeds, noise from {noise}: {rate:.1%} with a false difference")
    assert rate <= 0.06


def normal_gaps(rng, seeds, of_seeds, of_images, resamples=400):
    images = np.r_[0, rng.normal(0, of_images, resamples)]
    return rng.normal(0, of_seeds, (seeds, 1)) + images


def test_the_forecast_of_seeds_gives_the_width_and_the_images_set_a_limit():
    gaps = normal_gaps(np.random.default_rng(0), 400, 0.01, 0.002)
    early = difference(0 * gaps[:30], gaps[:30], images=100)
    assert early.image_margin == pytest.approx(1.98 * 0.002, rel=0.1)
    seeds = seeds_for(early, 0.0045, sequential=False)
    assert difference(0 * gaps[:seeds], gaps[:seeds], images=100).margin == pytest.approx(0.0045, rel=0.1)
    assert seeds_needed([early], 30, 0.01) == 30 < seeds_needed([early], 30, 0.001) < 400


def false_rate_with_stopping(precision, allowing, trials, rows=2):
    """Seeds of deviation 1 are all the noise, which is the worst case for a rule that looks at their spread."""
    rng, false = np.random.default_rng(0), 0
    for _ in range(trials):
        baseline, *others = (normal_gaps(rng, 50, 0.5**0.5, 0, resamples=2) for _ in range(rows))
        seeds, wanted = 0, 3
        while seeds < wanted:
            seeds, found = wanted, [difference(baseline[:wanted], row[:wanted], 100, allowing) for row in others]
            wanted = next_seed_count(seeds, seeds_needed(found, seeds, precision), 50)
        assert max(each.margin for each in found) <= precision or seeds == 50
        false += any(each.verdict != "no clear difference" for each in holm(found))
    return false / trials


def test_stopping_raises_the_rate_of_false_verdicts_only_if_it_is_not_allowed_for():
    assert false_rate_with_stopping(0.6, True, 800) <= 0.06 < false_rate_with_stopping(0.6, False, 800)


@pytest.mark.slow
@pytest.mark.parametrize(("rows", "trials", "allowing"), [(2, 10_000, True), (2, 4000, False), (6, 2000, True)])
def test_false_differences_at_the_worst_precision(rows, trials, allowing):
    rate = false_rate_with_stopping(0.45, allowing, trials, rows)
    print(f"\n{rows} rows, {'' if allowing else 'not '}allowing for the stopping: {rate:.1%} with a false difference")
    assert (rate <= 0.055) == allowing


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "precision"), [("seeds", 0.04), ("both", 0.036), ("images", 0.02)])
def test_false_differences_are_rare_when_seeds_are_added_for_a_precision(noise, precision):
    rng = np.random.default_rng([2, list(NOISES).index(noise)])
    found = [simulated_rows(rng, 3, *NOISES[noise], [0], 50, precision)[0] for _ in range(1000)]
    rate = np.mean([each.verdict != "no clear difference" for each in found])
    seeds = np.mean([len(each.per_seed) for each in found])
    print(f"\nNoise from {noise}, {seeds:.0f} seeds on average: {rate:.1%} false differences")
    assert rate <= 0.065
