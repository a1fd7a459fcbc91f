"""Results files of other programs: image ids that are names, other box conventions, partial cover and LVIS."""

import json
import tracemalloc

import hotcoco
import numpy as np
import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.conventions import COCO_IDS
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.mistakes import error_types
from ciou_plugin.evaluation.results import read_results, write_results
from tests.data.samples import evaluate_files, paint, read, sample, save
from tests.data.writers import write

SIZE = np.array([640, 480])
FORMATS = {  # from corners and extents
    "xyxy": lambda xy, wh: np.hstack([xy, xy + wh]),
    "cxcywh": lambda xy, wh: np.hstack([xy + wh / 2, wh]),
    "xywhn": lambda xy, wh: np.hstack([xy / SIZE, wh / SIZE]),
    "cxcywhn": lambda xy, wh: np.hstack([(xy + wh / 2) / SIZE, wh / SIZE]),
}


def scene(random, count=None):
    """The images and boxes of a few to many objects, which are small, mixed, or large and central."""
    count = count or random.choice([20, 60, 300])
    low, high = [(0.02, 0.08), (0.05, 0.6), (0.5, 0.9)][random.integers(3)]
    extents = random.uniform(low, high, (count, 2)) * SIZE
    images = random.integers(count // random.choice([1, 5]) + 1, size=count) + 1 if high < 0.9 else np.arange(count) + 1
    return images, np.hstack([random.random((count, 2)) * (SIZE - extents), extents])


def rows(images, boxes, random):
    columns = images.tolist(), boxes.tolist(), random.random(len(images)).tolist()
    return [{"image_id": i, "category_id": 1, "bbox": box, "score": s} for i, box, s in zip(*columns, strict=True)]


def truth_of(folder, images, boxes, random, sized=True):
    size = {"width": 640, "height": 480} if sized else {}
    records = [{"id": id_, "file_name": f"p{id_}.jpg", **size} for id_ in range(1, images.max() + 1)]
    categories = [{"id": 1, "name": "cell"}]
    return read(folder, {"images": records, "categories": categories, "annotations": rows(images, boxes, random)})


def told(capsys, *arguments):
    """What reading results says, in a stop or in lines."""
    capsys.readouterr()
    try:
        read_results(*arguments)
    except UserError as error:
        return str(error)
    return capsys.readouterr().err


def ap(dataset, found, **options):
    return evaluate(read_results(found, dataset, **options), "bbox").summary["AP"]


@pytest.mark.parametrize("box_format", FORMATS)
def test_another_box_format_is_named_and_then_read(tmp_path, capsys, box_format):
    for seed in range(10):
        random = np.random.default_rng(seed)
        images, boxes = scene(random)
        dataset = truth_of(tmp_path, images, boxes, random)
        found = rows(images, FORMATS[box_format](boxes[:, :2], boxes[:, 2:]), random)
        said = told(capsys, found, dataset)
        assert "`box_format`" in said and box_format in said
        assert ap(dataset, found, box_format=box_format) == pytest.approx(1)


def test_boxes_of_resized_images_earn_a_line(tmp_path, capsys):
    images, boxes = scene(random := np.random.default_rng(0))
    dataset = truth_of(tmp_path, images, boxes, random)
    assert ap(dataset, rows(images, 0.3 * boxes, random)) < 0.01
    assert "the images' own pixels" in capsys.readouterr().err


WEAK = {
    "noisy": lambda random, boxes: boxes + random.normal(0, 0.3, boxes.shape) * np.tile(boxes[:, 2:], 2),
    "blind": lambda random, boxes: scene(random, len(boxes))[1],
    "too large": lambda random, boxes: np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, 2 * boxes[:, 2:]]),
    "too small": lambda random, boxes: np.hstack([boxes[:, :2] + boxes[:, 2:] / 4, boxes[:, 2:] / 2]),
    "empty": lambda random, boxes: boxes * [1, 1, 0, 0],
}


@pytest.mark.parametrize("weakness", WEAK)
def test_a_weak_detector_is_scored_as_it_is_written(tmp_path, weakness):
    for seed in range(10):
        random = np.random.default_rng(seed)
        images, boxes = scene(random, random.choice([1, 3, 20, 200]))
        dataset = truth_of(tmp_path, images, boxes, random)
        found = save(tmp_path / "found.json", rows(images, WEAK[weakness](random, boxes), random))
        assert (read_results(found, dataset, box_format="xywh").image + 1 == images).all()


@pytest.mark.parametrize(
    ("candidates", "truth"),
    [
        ("yolox_nano/candidates.npz", "yolox_nano/val2017_boxes.json"),
        ("candidates/nanodet.npz", "yolox_nano/val2017_boxes.json"),
        ("candidates/bccd_fcos.npz", "bccd/val.json"),
        ("candidates/nuclei_mask_rcnn.npz", "nuclei/val.json"),
    ],
)
def test_real_detectors_pass_and_their_other_conventions_do_not(data, capsys, candidates, truth):
    dataset, stored = read_dataset(Source(data / truth), check_images=False), np.load(data / candidates)
    columns = np.repeat(stored["image_ids"], np.diff(stored["offsets"])), stored["category_ids"], stored["scores"]
    corners = stored["boxes"][:8000].astype(float)
    xy, wh = corners[:, :2], corners[:, 2:] - corners[:, :2]

    def said_of(boxes):
        fields = ("bbox", "image_id", "category_id", "score")
        values = zip(boxes.tolist(), *(column[:8000].tolist() for column in columns), strict=True)
        return told(capsys, [dict(zip(fields, each, strict=True)) for each in values], dataset)

    assert "box_format" not in said_of(np.hstack([xy, wh]))
    for box_format in ("xyxy", "cxcywh", "xywhn"):
        assert box_format in said_of(FORMATS[box_format](xy, wh))


def named(tmp_path, files, ids, **more):
    """Perfect detections of one object an image, under these ids."""
    contents = sample(files)
    contents["annotations"] = contents["annotations"][0:1] + contents["annotations"][3:4]
    found = [
        {**row, "image_id": ids[at], "score": 0.9, **{key: values[at] for key, values in more.items()}}
        for at, row in enumerate(contents["annotations"])
    ]
    return save(tmp_path / "truth.json", contents), save(tmp_path / "found.json", found)


@pytest.mark.parametrize(
    ("files", "ids", "more"),
    [
        (["2.jpg", "1.jpg"], [2, 1], {"file_name": ["2.jpg", "1.jpg"]}),
        (["0007.jpg", "0009.png"], [7, 9], {}),
        (["left.jpg", "right.rf.a1.jpg"], ["left", "right.rf.a1"], {}),
        (["a/0.jpg", "b/0.jpg"], ["C:\\data\\a\\0.jpg", "/data/b/0.jpg"], {}),
        (["a/0.jpg", "b/0.jpg"], [1, 2], {"file_name": ["0.jpg", "0.jpg"]}),
    ],
)
def test_image_ids_may_be_the_files_names(tmp_path, files, ids, more):
    assert evaluate_files(*named(tmp_path, files, ids, **more), "bbox").summary["AP"] == pytest.approx(1)


def test_a_name_that_two_images_share_is_refused(tmp_path):
    with pytest.raises(UserError, match="no one image"):
        evaluate_files(*named(tmp_path, ["a/x.jpg", "b/x.jpg"], ["x", "x"]), "bbox")


def perfect(contents, **changes):
    return [row | {"score": 1} | {key: new(row) for key, new in changes.items()} for row in contents["annotations"]]


def test_image_ids_that_may_be_stems_ask_which_unless_we_wrote_them(tmp_path):
    contents = sample(["0.jpg", "1.jpg", "2.jpg"])
    del contents["annotations"][:2]
    contents["annotations"][0]["bbox"] = [9, 9, 9, 9]
    dataset, by_stem = read(tmp_path, contents), perfect(contents, image_id=lambda row: row["image_id"] - 1)
    with pytest.raises(UserError, match="set `image_ids` to ids or names"):
        ap(dataset, by_stem)
    assert ap(dataset, by_stem, image_ids="names") == ap(dataset, perfect(contents)) == pytest.approx(1)
    as_ids = read_results(by_stem, dataset, image_ids="ids")
    write_results(as_ids, tmp_path / "saved.json")
    assert read_results(tmp_path / "saved.json", dataset).image.tolist() == as_ids.image.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("zero", [{"name": "parts", "supercategory": "none"}, {"name": "_background_"}])
def test_labels_from_zero_do_not_pass_for_ids_beside_an_unused_category_0(tmp_path, zero):
    contents = sample()
    contents["categories"] = [{"id": 0, **zero}] + [
        each | {"supercategory": "parts"} for each in contents["categories"]
    ]
    dataset, found = read(tmp_path, contents), perfect(contents, category_id=lambda row: row["category_id"] - 1)
    with pytest.raises(UserError, match="set `category_ids` to ids or from-0"):
        ap(dataset, found)
    assert ap(dataset, found, category_ids="from-0") == ap(dataset, perfect(contents)) == pytest.approx(1)


def test_cocos_own_ids_are_scored_against_its_yaml(tmp_path):
    paint(tmp_path / "images/7.jpg")
    write(tmp_path / "labels/7.txt", "11 .5 .5 .5 .5\n79 .5 .5 .5 .5")
    names = ["person", *(f"c{number}" for number in range(78)), "toothbrush"]
    dataset = read_dataset(Source(write(tmp_path / "data.yaml", f"val: images\nnames: {names}")))
    found = [{"image_id": 7, "category_id": COCO_IDS[at], "bbox": [16, 12, 32, 24], "score": 1} for at in (11, 79)]
    assert ap(dataset, found) == pytest.approx(1)
    with pytest.raises(UserError, match="`category_ids` to ids or coco"):
        ap(dataset, found[:1])


def test_a_folder_of_results_is_told_to_be_json(tmp_path):
    with pytest.raises(UserError, match="give one JSON file"):
        read_results(tmp_path, read(tmp_path, sample()))


def test_a_dense_slide_is_read_in_little_memory(tmp_path):
    random = np.random.default_rng(0)
    found = rows(
        np.ones(10_000, int), np.hstack([random.uniform(0, 2e4, (10_000, 2)), np.full((10_000, 2), 20)]), random
    )
    slide = {"images": [{"id": 1, "width": 20020, "height": 20020}], "categories": [{"id": 1, "name": "cell"}]}
    dataset = read(tmp_path, slide | {"annotations": found})
    tracemalloc.start()
    read_results([row | {"bbox": [row["bbox"][0] + 3, *row["bbox"][1:]]} for row in found], dataset)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


@pytest.mark.parametrize("key", ["class", "category_name"])
def test_class_names_win_over_ids_in_another_order(tmp_path, key):
    contents = sample()
    found = [
        row | {"category_id": 3 - row["category_id"], key: ["Bolt", "écrou"][row["category_id"] - 1], "score": 1}
        for row in contents["annotations"]
    ]
    truth = save(tmp_path / "truth.json", contents)
    assert evaluate_files(truth, save(tmp_path / "found.json", found), "bbox").summary["AP"] == pytest.approx(1)
    found.append(found[0] | {key: "screw"})  # a class that the split lacks
    assert ap(read(tmp_path, contents), found) == pytest.approx(1)


def test_an_unknown_name_is_left_out_unless_its_id_is_a_class(tmp_path):
    dataset = read(tmp_path, contents := sample())
    found = perfect(contents, category_name=lambda row: ["bolt", "nut"][row["category_id"] - 1])
    with pytest.raises(UserError, match="`category_ids` to ids or names"):
        ap(dataset, found)
    assert [ap(dataset, found, category_ids=way) for way in ("ids", "names")] == pytest.approx([1, 0.5])
    assert ap(dataset, [found[0], found[2], found[1] | {"category_id": 3}]) == pytest.approx(0.5)


def test_a_model_that_confuses_classes_is_scored_with_a_line(tmp_path, capsys):
    contents = sample([f"p{number}.jpg" for number in range(40)])
    assert ap(read(tmp_path, contents), perfect(contents, category_id=lambda row: 3 - row["category_id"])) == 0
    assert "only 0 of the 80 surest detections" in capsys.readouterr().err


def test_the_output_says_how_many_images_have_no_detection(command, tmp_path):
    contents = sample("abcde")
    found = save(tmp_path / "found.json", [contents["annotations"][0] | {"score": 1}])
    truth = save(tmp_path / "truth.json", contents)
    assert "Images with no detection: 4 of 5." in command("eval", truth, found)
    assert json.loads(command("eval", truth, found, "--json"))["images_without_detections"] == 4


@pytest.mark.parametrize("seed", range(3))
def test_an_lvis_file_is_scored_by_lvis_rules(tmp_path, seed):
    random = np.random.default_rng(seed)
    boxes = np.hstack([random.uniform(0, 300, (40, 2)), random.uniform(10, 150, (40, 2))])
    objects = [
        row | {"id": id_, "category_id": int(random.integers(1, 7)), "area": row["bbox"][2] * row["bbox"][3]}
        for id_, row in enumerate(rows(np.arange(40) % 8 + 1, boxes, random), 1)
    ]
    images = []
    for id_ in range(1, 9):
        present = {row["category_id"] for row in objects if row["image_id"] == id_}
        lists = {
            "neg_category_ids": sorted({*range(1, 7)} - present)[:1],
            "not_exhaustive_category_ids": [min(present)],
        }
        images.append({"id": id_, "width": 640, "height": 480, **lists})
    categories = [{"id": id_, "name": f"class {id_}", "frequency": "rcf"[id_ % 3]} for id_ in range(1, 7)]
    truth = save(tmp_path / "truth.json", {"images": images, "categories": categories, "annotations": objects})
    found = rows(np.arange(2800) % 8 + 1, np.tile(boxes, (70, 1)) + random.normal(0, 2, (2800, 4)), random)
    found = [row | {"category_id": int(random.integers(1, 7))} for row in found]
    scores = evaluate_files(truth, save(tmp_path / "found.json", found), "bbox")

    reference = hotcoco.COCO(str(truth))
    scorer = hotcoco.COCOeval(reference, reference.load_res(found), "bbox", lvis_style=True)
    scorer.run()
    expected = {name.replace("AR@", "AR").removesuffix("@300"): value for name, value in scorer.get_results().items()}
    assert {"APr", "AR300"} < expected.keys()
    assert {name: scores.summary[name] for name in expected} == pytest.approx(expected, abs=1e-12)
    assert scores.lvis

    dataset, gains = read_dataset(Source(truth), check_images=False), scorer.tide_errors()["delta_ap"]
    errors = error_types(read_results(tmp_path / "found.json", dataset), "bbox")
    assert errors == pytest.approx({name: gains[name] for name in errors})


def test_results_may_be_a_list_of_records_with_numpy_values(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "the results").mkdir()  # which is what messages call such a list
    found = [{"image_id": np.int64(2), "category_id": 1, "bbox": np.float32([4, 4, 20, 10]), "score": np.float32(0.5)}]
    results = read_results(found, read(tmp_path, sample()))
    assert (results.image.tolist(), results.boxes.tolist()) == ([1], [[4, 4, 20, 10]])


def test_eval_and_compare_name_and_take_the_options(command, tmp_path):
    truth, contents = save(tmp_path / "truth.json", sample()), sample()
    found = perfect(
        contents,
        category_id=lambda row: row["category_id"] - 1,
        bbox=lambda row: np.divide(row["bbox"], [64, 48] * 2).tolist(),
    )
    files = [save(tmp_path / f"{name}.json", found) for name in "ab"]
    options = ["--category-ids", "from-0", "--box-format", "xywhn", "--json"]
    assert "--category-ids" in command("eval", truth, files[0], refused=True)
    assert "--box-format" in command("eval", truth, files[0], *options[:2], refused=True)
    assert json.loads(command("eval", truth, files[0], *options))["bbox"]["AP"] == pytest.approx(1)
    sides = ["--baseline", files[0], "--candidate", files[1], "--val-annotations", truth]
    first = command("compare", *sides, "--work-dir", tmp_path / "compared", *options)
    assert command("compare", tmp_path / "compared", "--json") == first
