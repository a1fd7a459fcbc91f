import json
from dataclasses import replace

import numpy as np
import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Detections, Source
from ciou_plugin.evaluation.bootstrap import resample_counts
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.mistakes import confusion_matrix
from ciou_plugin.evaluation.operating_point import (
    FEWEST_OBJECTS,
    OperatingPoint,
    best_cuts,
    operating_point,
    rank,
    tally,
)
from ciou_plugin.evaluation.results import collect, read_results
from ciou_plugin.experiments.tune.search import _at_cuts
from tests.data.samples import evaluate_files, save
from tests.evaluation.simulated import noisy_detections, results_file


@pytest.fixture(scope="module")
def dataset(shapes):
    return read_dataset(Source(shapes / "val.json"))


def test_a_worked_example_with_a_duplicate_a_miss_and_a_crowd(tmp_path):
    objects = [(1, [0, 0, 10, 10], 0), (1, [20, 0, 10, 10], 0), (2, [0, 0, 10, 10], 0), (2, [40, 40, 50, 50], 1)]
    truth = {
        "images": [{"id": 1, "width": 99, "height": 99}, {"id": 2, "width": 99, "height": 99}],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [{"image_id": i, "category_id": 1, "bbox": box, "iscrowd": crowd} for i, box, crowd in objects],
    }
    rows = [(1, [0, 0, 10, 10], 0.9), (1, [1, 0, 10, 10], 0.8), (2, [50, 50, 9, 9], 0.7), (1, [20, 0, 10, 10], 0.6)]
    rows.append((1, [60, 60, 10, 10], 0.2))
    found = [{"image_id": image, "category_id": 1, "bbox": box, "score": score} for image, box, score in rows]
    files = save(tmp_path / "truth.json", truth), save(tmp_path / "found.json", found)
    assert evaluate_files(*files, "bbox").operating_point == OperatingPoint(0.4, 2 / 3, 2 / 3, 2 / 3, 1, 1.0)
    assert evaluate_files(*files, "bbox", score_threshold=0.2).operating_point.count_error == 1.5
    assert evaluate_files(*files, "bbox", score_threshold=2).operating_point == OperatingPoint(2, None, 0, 0, 0, 1.5)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_threshold_beats_every_other_on_the_chosen_images(dataset, seed):
    [matches] = match(collect(dataset, noisy_detections(dataset, seed, 0.15)), "bbox")
    ranking, chosen = rank(matches), np.random.default_rng(seed).random(len(dataset.image_ids)) < 0.6

    def figures(cut):
        found, true, _, objects, miscounted = tally(ranking, cut)[chosen].sum(axis=0)
        return {"f1": 2 * true / (found + objects), "count_error": miscounted}

    for aim, key, best in (("f1", "f1", max), ("count", "count_error", min)):
        threshold = best_cuts(ranking, aim, chosen)[-1]
        assert figures(threshold)[key] == best(figures(score)[key] for score in np.unique(ranking.scores))
        assert threshold not in ranking.scores[chosen[ranking.images]]


@pytest.mark.parametrize("seed", range(3))
def test_each_class_gets_its_best_cut_unless_it_has_too_few_objects(shapes, seed):
    dataset = read_dataset(Source(shapes / "train.json"))
    found = [each._replace(scores=each.scores / (1 + each.labels)) for each in noisy_detections(dataset, seed, 0.15)]
    [matches] = match(collect(dataset, found), "bbox")
    ranking, everywhere = rank(matches), np.ones(len(found), bool)
    assert matches.objects.sum(axis=1).min() >= FEWEST_OBJECTS
    every = [operating_point(matches, score)[1] for score in np.unique(ranking.scores)]
    for aim, key, best in (("f1", "f1", max), ("count", "count_error", min)):
        *cuts, shared = best_cuts(ranking, aim, everywhere)
        for label, figures in enumerate(operating_point(matches, np.array(cuts))[1]):
            assert figures[key] == best(each[label][key] for each in every)
        assert cuts[0] >= shared >= cuts[-1] and cuts[0] > cuts[-1]
        assert len(set(best_cuts(ranking, aim, np.arange(len(found)) < 2))) == 1


def with_labels_shifted(dataset):
    """Every object exactly, and those of the first class called the second."""
    exact = [Detections(*(column[::3] for column in each[:3])) for each in noisy_detections(dataset, 0, 0.0)]
    return collect(dataset, [each._replace(labels=np.maximum(each.labels, 1)) for each in exact])


def test_a_surplus_of_one_class_does_not_hide_the_lack_of_another(dataset):
    scores, objects = evaluate(with_labels_shifted(dataset), "bbox", score_threshold=0), dataset.objects.labels
    first, second, *_ = scores.per_class.values()
    assert scores.operating_point.count_error == 2 * (objects == 0).sum() / len(dataset.image_ids) > 0
    assert (first["detections"], first["objects"], first["recall"], first["precision"]) == (
        0,
        sum(objects == 0),
        0,
        None,
    )
    assert (second["detections"], second["recall"]) == (sum(objects <= 1), 1)


def test_the_confusion_matrix_shows_which_class_is_taken_for_which(dataset):
    counts, objects = confusion_matrix(with_labels_shifted(dataset), 0), np.bincount(dataset.objects.labels)
    assert (counts[0, 1], counts[1, 1], counts.sum()) == (objects[0], objects[1], objects.sum())


def test_the_confusion_matrix_agrees_with_the_operating_point_on_coco(data):
    dataset = read_dataset(Source(data / "cocoapi" / "instances_val2014_100.json"), check_images=False)
    results = read_results(data / "cocoapi" / "instances_val2014_fakebbox100_results.json", dataset)
    counts = confusion_matrix(results, 0.3)
    for label, figures in enumerate(evaluate(results, "bbox", score_threshold=0.3).per_class.values()):
        assert (counts[label].sum(), counts[:, label].sum()) == (figures["objects"], figures["detections"])
        assert counts[label, label] == round((figures["recall"] or 0) * figures["objects"])


def test_resamples_and_a_threshold_for_each_image_are_counted(dataset):
    [matches] = match(collect(dataset, noisy_detections(dataset, 0, 0.15)), "bbox")
    ranking, counts = rank(matches), resample_counts(len(dataset.image_ids), 3)
    odd = np.arange(len(dataset.image_ids)) % 2 == 1
    mixed = tally(ranking, np.where(odd, 0.3, 0.6)[ranking.images])
    assert (mixed == np.where(odd[:, None], tally(ranking, 0.3), tally(ranking, 0.6))).all()
    drawn = np.repeat(np.arange(len(odd)), counts[2])
    _, errors = _at_cuts(ranking, np.where(odd, 0.3, 0.6)[ranking.images], counts)
    assert errors[2] == pytest.approx(mixed[drawn, -1].mean())


@pytest.mark.parametrize("scale", [1e-12, 1, 100, -1])
def test_the_threshold_gives_its_figures_again_whatever_the_scale_of_the_scores(dataset, scale):
    results = collect(dataset, noisy_detections(dataset, 1, 0.1))
    results = replace(results, scores=scale * np.random.default_rng(0).random(len(results)))
    point = evaluate(results, "bbox").operating_point
    assert evaluate(results, "bbox", score_threshold=float(str(point.score_threshold))).operating_point == point
    assert point.f1 > 0.3


def test_the_printed_threshold_gives_the_printed_figures(ciou, dataset, tmp_path):
    files = dataset.path, results_file(tmp_path / "found.json", dataset, 0, 0.1)
    [row] = [line for line in ciou("eval", *files).stdout.split("Operating point")[1].splitlines() if "Boxes" in line]
    _, threshold, _, _, f1, duplicates, _ = row.split()
    point = json.loads(ciou("eval", *files, "--score-thr", threshold, "--json").stdout)["operating_point"]["bbox"]
    assert (f"{100 * point['f1']:.2f}", str(point["duplicates"])) == (f1, duplicates)
