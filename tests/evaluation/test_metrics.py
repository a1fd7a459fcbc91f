import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import collect, read_results, write_results
from tests.data.samples import evaluate_files, pycocotools_scores, read, sample, save, with_polygons

NOTHING = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int))
FOUND = {"image_id": 1, "category_id": 1, "bbox": [4, 4, 20, 10], "score": 0.5}


def cocoapi(data, kind):
    return data / "cocoapi/instances_val2014_100.json", data / f"cocoapi/instances_val2014_fake{kind}100_results.json"


def assert_equals_pycocotools(truth, results, iou_type):
    scores = evaluate_files(truth, results, iou_type)
    summary, by_class = pycocotools_scores(json.loads(truth.read_text()), json.loads(results.read_text()), iou_type)
    assert list(scores.summary.values()) == pytest.approx(summary, abs=1e-9)
    assert [each["AP"] for each in scores.per_class.values()] == pytest.approx(by_class, abs=1e-9)


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_the_command_gives_the_published_values(ciou, data, iou_type):
    section = (data / "cocoapi/val2014_fake_eval_res.txt").read_text().split(f"type={iou_type}")[1]
    published = re.findall(r"\] = (\d\.\d+)", section)[:12]
    scores = json.loads(ciou("eval", *cocoapi(data, iou_type), "--iou-type", iou_type, "--json").stdout)[iou_type]
    assert " ".join(scores) == "AP AP50 AP75 APs APm APl AR1 AR10 AR100 ARs ARm ARl"
    assert [f"{value:.3f}" for value in scores.values()] == published


@pytest.mark.parametrize(("kind", "iou_type"), [("bbox", "bbox"), ("segm", "segm"), ("segm", "bbox")])
def test_real_results_score_as_in_pycocotools(data, kind, iou_type):
    assert_equals_pycocotools(*cocoapi(data, kind), iou_type)


@given(seed=st.integers(0, 2**32))
def test_random_scenes_with_ties_crowds_and_shuffled_ids_score_as_in_pycocotools(tmp_path_factory, seed):
    random, folder = np.random.default_rng(seed), tmp_path_factory.mktemp("scene")
    images, categories = random.permutation(30)[:3].tolist(), random.permutation(9)[:3].tolist()
    annotations, results = [], []
    for number in range(1, random.integers(2, 14)):
        box = np.r_[random.integers(0, 60, 2), random.choice([0.5, 8, 32, 33, 96, 120], 2)]
        place = {"image_id": int(random.choice(images)), "category_id": int(random.choice(categories))}
        crowd = int(number > 1 and random.random() < 0.2)
        annotations.append({"id": number, **place, "bbox": box.tolist(), "area": box[2] * box[3], "iscrowd": crowd})
        for _ in range(random.choice([1, 3, 110], p=[0.6, 0.38, 0.02])):
            near = box * random.choice([1, 1, 0.9, 1.2, 2], 4)
            results.append({**place, "bbox": near.tolist(), "score": random.integers(5) / 4})
    truth = {
        "images": [{"id": id_, "width": 200, "height": 200} for id_ in images],
        "categories": [{"id": id_, "name": f"class {id_}"} for id_ in categories],
        "annotations": annotations,
    }
    assert_equals_pycocotools(save(folder / "truth.json", truth), save(folder / "found.json", results), "bbox")


def test_a_mask_is_sized_by_its_own_area_even_beside_a_box(data, tmp_path):
    truth, results = cocoapi(data, "segm")
    boxed = save(tmp_path / "boxed.json", [row | {"bbox": [0, 0, 1, 1]} for row in json.loads(results.read_text())])
    assert evaluate_files(truth, boxed, "segm") == evaluate_files(truth, results, "segm")


@pytest.mark.parametrize("iou_type", ["bbox", "segm"])
def test_no_detections_score_zero(tmp_path, iou_type):
    dataset = read(tmp_path, with_polygons(sample()), masks=True)
    for results in (collect(dataset, [NOTHING] * 2), read_results(save(tmp_path / "none.json", []), dataset)):
        summary = evaluate(results, iou_type).summary
        assert (summary["AP"], summary["AR100"], summary["APl"]) == (0, 0, None)


@pytest.mark.parametrize("ids", [("frame-b", "frame-a"), (10**30, 2**63), ("007", "é 8"), (0, -1)])
def test_saved_results_keep_the_users_own_ids(tmp_path, ids):
    contents = sample()
    for number, id_ in enumerate(ids):
        contents["images"][number]["id"] = contents["categories"][number]["id"] = id_
    for annotation in contents["annotations"]:
        annotation.update(image_id=ids[annotation["image_id"] - 1], category_id=ids[annotation["category_id"] - 1])
    dataset = read(tmp_path, contents, classes=["bolt", "écrou", "washer"])
    perfect = Detections(np.array([[4, 4, 24, 14], [30, 20, 46, 44], [0, 0, 9, 9]]), np.ones(3), np.arange(3))
    write_results(collect(dataset, [perfect] * 2), tmp_path / "results.json")

    saved = json.loads((tmp_path / "results.json").read_text(encoding="ascii"))
    fields = ("image_id", "category_id", "bbox")
    assert len(saved) == 4
    assert all([a[f] for f in fields] in [[row[f] for f in fields] for row in saved] for a in contents["annotations"])
    assert evaluate_files(tmp_path / "labels.json", tmp_path / "results.json", "bbox").summary["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image_id": 9}, r"detection \[1\] has the image id 9"),
        ({"category_id": 0}, r"detection \[1\] has the category id 0.*`category_ids`"),
        ({"bbox": [1, 2, 3]}, r"detection \[1\] has the bbox \[1.0, 2.0, 3.0\]"),
        ({"bbox": None}, r"detection \[1\] has no bbox"),
        ({"score": "nan"}, r"detection \[1\] has the score nan"),
        ({"score": float("nan")}, r"not valid JSON.*line 1.*NaN"),
        ({"score": None}, r"\$\[1\].score"),
    ],
)
def test_a_faulty_detection_is_named(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        read_results(save(tmp_path / "found.json", [FOUND, FOUND | change]), read(tmp_path, sample()))


def test_boxes_cannot_be_scored_as_masks(tmp_path):
    truth = save(tmp_path / "truth.json", with_polygons(sample()))
    with pytest.raises(UserError, match="no masks"):
        evaluate_files(truth, save(tmp_path / "found.json", [FOUND]), "segm")


def test_a_mask_at_the_networks_size_is_refused(tmp_path):
    found = save(tmp_path / "found.json", [FOUND | {"segmentation": {"size": [10, 10], "counts": [50, 50]}}])
    with pytest.raises(UserError, match=r"size \[10, 10\] on an image of height 48"):
        evaluate_files(save(tmp_path / "truth.json", with_polygons(sample())), found, "segm")


def test_a_diverged_model_is_not_scored(tmp_path):
    with pytest.raises(UserError, match="NaN"):
        collect(read(tmp_path, sample()), [NOTHING, Detections(np.full((1, 4), np.nan), np.ones(1), np.zeros(1))])


def test_swapped_arguments_get_one_sentence(ciou, tmp_path):
    done = ciou("eval", save(tmp_path / "found.json", [FOUND]), save(tmp_path / "truth.json", sample()), status=1)
    assert "found.json should hold COCO annotations" in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_the_command_prints_class_names_as_text_and_imports_nothing_heavy(ciou, tmp_path, monkeypatch):
    contents = sample()
    contents["categories"][0]["name"] = "[bold]bolt[/]"
    save(tmp_path / "data/val.json", contents)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    done = ciou("eval", tmp_path / "data", save(tmp_path / "found.json", [FOUND]))
    assert re.search(r"\[bold\]bolt\[/\] +50\.50", done.stdout)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "hotcoco" in imported
    assert not imported & {"torch", "numba", "scipy", "matplotlib", "PIL", "requests"}
