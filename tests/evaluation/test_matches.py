import json

import hotcoco
import numpy as np
import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.evaluation import overlaps
from ciou_plugin.evaluation.bootstrap import class_scores, resample_counts
from ciou_plugin.evaluation.matches import match
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import read_results
from tests.data.samples import evaluate_files, save, with_polygons


def grid_of_cells(folder, count):
    boxes = [[10 * (at % 50), 10 * (at // 50), 8, 8] for at in range(count)]
    rows = [{"image_id": 1, "category_id": 1, "bbox": box, "score": 0.9} for box in boxes]
    images, categories = [{"id": 1, "width": 500, "height": 500}], [{"id": 1, "name": "cell"}]
    truth = save(folder / "truth.json", {"images": images, "categories": categories, "annotations": rows})
    return truth, save(folder / "found.json", rows)


@pytest.mark.parametrize(("objects", "cap"), [(1, 100), (100, 100), (101, 300), (200, 400), (2000, 4000)])
def test_perfect_detections_score_one_however_many_objects_an_image_holds(tmp_path, objects, cap):
    scores = evaluate_files(*grid_of_cells(tmp_path, objects), "bbox")
    assert scores.max_dets == cap
    assert [scores.summary[name] for name in ("AP", "APs", "ARs", f"AR{cap}")] == pytest.approx([1] * 4)
    assert scores.summary["AR100"] == pytest.approx(min(100 / objects, 1))
    assert scores.operating_point.count_error == 0


def test_the_command_names_the_cap_and_takes_cocos(ciou, tmp_path):
    files = grid_of_cells(tmp_path, 200)
    assert "Up to 400 detections" in ciou("eval", *files).stdout
    scores = json.loads(ciou("eval", *files, "--max-dets", 100, "--json").stdout)
    assert (scores["max_dets"], scores["bbox"]["AP"]) == (100, pytest.approx(51 / 101))


def test_ar100_keeps_its_meaning_under_a_lower_cap(tmp_path):
    summary = evaluate_files(*grid_of_cells(tmp_path, 80), "bbox", max_dets=20).summary
    assert (summary["AR20"], summary["AR100"]) == pytest.approx((0.25, 1))


@pytest.mark.parametrize("seed", range(6))
def test_crowded_scenes_score_as_in_hotcoco_and_the_bootstrap_follows(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(overlaps, "PAIRS_AT_ONCE", 500)
    random = np.random.default_rng(seed)

    def boxes(count):  # on a coarse grid, so that overlaps tie and fall on the thresholds
        corners, sides = 4 * random.integers(0, 8, (count, 2)), random.choice([24, 32, 40, 96, 100], (count, 2))
        return [
            {"id": id_, "image_id": id_ % 2, "category_id": 1, "bbox": box, "area": box[2] * box[3]}
            for id_, box in enumerate(np.hstack([corners, sides]).tolist(), 1)
        ]

    truth = {
        "images": [{"id": id_, "width": 140, "height": 140} for id_ in (0, 1)],
        "categories": [{"id": 1, "name": "cell"}],
        "annotations": [row | {"iscrowd": int(row["id"] == 1)} for row in boxes(260)],
    }
    found = [row | {"score": random.integers(20) / 20} for row in boxes(700)]
    dataset = read_dataset(Source(save(tmp_path / "truth.json", truth)), check_images=False)
    results = read_results(save(tmp_path / "found.json", found), dataset)
    summary = evaluate(results, "bbox").summary

    reference = hotcoco.COCO(truth)
    scorer = hotcoco.COCOeval(reference, reference.load_res(found), "bbox")
    scorer.params.max_dets = [1, 10, 100, dataset.max_dets]
    scorer.evaluate()
    scorer.accumulate()
    precision, recall = scorer.eval["precision"], scorer.eval["recall"]
    expected = [*precision[..., -1].mean(axis=(0, 1, 2)), *recall[:, 0, 0].mean(axis=0), *recall[:, 0, 1:, -1].mean(0)]
    names = ["AP", "APs", "APm", "APl", "AR1", "AR10", "AR100", "AR300", "ARs", "ARm", "ARl"]
    assert [summary[name] for name in names] == pytest.approx(expected, abs=1e-12)

    resampled = class_scores(match(results, "bbox")[0], resample_counts(2, 0))
    assert {name: values.item() for name, values in resampled.items()} == pytest.approx(
        {name: summary[name] for name in ("AP", "AP75", "AR300")}
    )


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
@pytest.mark.parametrize("seed", range(8))
def test_boxes_and_masks_with_ties_and_crowds_score_as_in_pycocotools_at_any_cap(tmp_path, seed, iou_type):
    coco, cocoeval = pytest.importorskip("pycocotools.coco"), pytest.importorskip("pycocotools.cocoeval")
    random = np.random.default_rng(seed)
    cap = int(random.choice([3, 20, 150]))

    def rows(count):
        boxes = np.hstack([8 * random.integers(0, 4, (count, 2)), random.choice([24, 32, 40, 96, 104], (count, 2))])
        places = random.integers(1, 3, (count, 2)).tolist()
        return [
            {"id": at + 1, "image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            for at, (box, (image, label)) in enumerate(zip(boxes.tolist(), places, strict=True))
        ]

    truth = {
        "info": {},
        "images": [{"id": id_, "width": 130, "height": 130} for id_ in (1, 2)],
        "categories": [{"id": id_, "name": str(id_)} for id_ in (1, 2)],
        "annotations": [row | {"iscrowd": int(row["id"] % 12 == 0)} for row in rows(30)],
    }
    path, found = save(tmp_path / "truth.json", with_polygons(truth)), with_polygons({"annotations": rows(120)})
    reference = coco.COCO(path)
    found = [row | {"score": random.integers(6) / 5} for row in found["annotations"]]
    summary = evaluate_files(path, save(tmp_path / "found.json", found), iou_type, max_dets=cap).summary

    scorer = cocoeval.COCOeval(reference, reference.loadRes(found), iou_type)
    scorer.params.maxDets = [cap]
    scorer.evaluate()
    scorer.accumulate()
    tables = (
        np.ma.masked_less(scorer.eval[name][..., size, 0], 0) for name in ("precision", "recall") for size in range(4)
    )
    names = ["AP", "APs", "APm", "APl", f"AR{cap}", "ARs", "ARm", "ARl"]
    expected = [table.mean() if table.count() else None for table in tables]
    assert [summary[name] for name in names] == pytest.approx(expected, abs=1e-12)
