"""Results files of other programs: image ids that are names, other box conventions, partial cover and LVIS."""

import json

import hotcoco
import numpy as np
import pytest

from ciou_plugin.data.boxes import other_convention
from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.error_types import error_types
from ciou_plugin.evaluation.metrics import evaluate_files
from ciou_plugin.evaluation.results import read_results
from tests.data.samples import read, sample, save

SIZE = np.array([640, 480])
CONVENTIONS = {  # from corners and extents, and the words that name it
    "in fractions": lambda xy, wh: np.hstack([xy / SIZE, wh / SIZE]),
    r"like \[x1, y1, x2, y2\]:": lambda xy, wh: np.hstack([xy, xy + wh]),
    r"like \[centre x, centre y, width, height\]:": lambda xy, wh: np.hstack([xy + wh / 2, wh]),
    r"like \[y1, x1, y2, x2\] in thousandths": lambda xy, wh: (
        1000 * np.hstack([(xy / SIZE)[:, ::-1], ((xy + wh) / SIZE)[:, ::-1]])
    ),
    r"like \[x, y, width, height\] in percent": lambda xy, wh: 100 * np.hstack([xy / SIZE, wh / SIZE]),
    "resized images": lambda xy, wh: 0.3 * np.hstack([xy, wh]),
    "network's input": lambda xy, wh: np.hstack([xy * 416 / SIZE, wh * 416 / SIZE]),
    "negative": lambda xy, wh: np.hstack([xy + wh, -wh]),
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
    records = [{"id": id_, "file_name": f"{id_ % images.max() + 1}.jpg", **size} for id_ in range(1, images.max() + 1)]
    categories = [{"id": 1, "name": "cell"}]
    return read(folder, {"images": records, "categories": categories, "annotations": rows(images, boxes, random)})


@pytest.mark.parametrize("words", CONVENTIONS)
def test_another_convention_is_named_whatever_one_stray_box_holds(tmp_path, words):
    for seed in range(15):
        random = np.random.default_rng(seed)
        images, boxes = scene(random)
        dataset = truth_of(tmp_path, images, boxes, random, sized=seed % 2 or "] in" in words)
        found = boxes + random.normal(0, 0.03, boxes.shape) * np.tile(boxes[:, 2:], 2)
        found = CONVENTIONS[words](found[:, :2], found[:, 2:])
        found[0] = [[300, 200, 20, 20], [0.1, 0.1, 1.002, 0.5], [5000, 9, -3, 2]][seed % 3]
        with pytest.raises(UserError, match=words):
            read_results(save(tmp_path / "found.json", rows(images, found, random)), dataset)


WEAK = {
    "noisy": lambda random, boxes: boxes + random.normal(0, 0.3, boxes.shape) * np.tile(boxes[:, 2:], 2),
    "blind": lambda random, boxes: scene(random, len(boxes))[1],
    "too large": lambda random, boxes: np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, 2 * boxes[:, 2:]]),
    "too small": lambda random, boxes: np.hstack([boxes[:, :2] + boxes[:, 2:] / 4, boxes[:, 2:] / 2]),
    "huge and unclipped": lambda random, boxes: random.uniform([-50, -50, 450, 350], [150, 120, 700, 500], boxes.shape),
    "empty": lambda random, boxes: boxes * [1, 1, 0, 0],
}


@pytest.mark.parametrize("weakness", WEAK)
def test_a_weak_detector_is_never_stopped_or_moved_to_other_images(tmp_path, weakness):
    for seed in range(40):
        random = np.random.default_rng(seed)
        images, boxes = scene(random, random.choice([1, 3, 20, 200]))
        dataset = truth_of(tmp_path, images, boxes, random)
        found = save(tmp_path / "found.json", rows(images, WEAK[weakness](random, boxes), random))
        assert (read_results(found, dataset).image + 1 == images).all()


def test_annotations_in_another_convention_are_noticed_despite_a_stray_and_sound_ones_are_not():
    for seed in range(50):
        random = np.random.default_rng(seed)
        corners = (random.uniform(-0.2, 1.2, (200, 2, 2)) * SIZE).round()
        corners.sort(axis=1)
        sizes, (xy, far) = np.tile(SIZE, (200, 1)), corners.clip(0, SIZE).transpose(1, 0, 2)
        assert other_convention(np.hstack([corners[:, 0], corners[:, 1] - corners[:, 0]]), sizes) is None
        assert other_convention(np.hstack([xy, far - xy]), sizes) is None
        assert other_convention(scene(random, 200)[1], sizes) is None
        for words, convert in zip(("fractions", "x1, y1", "centre"), CONVENTIONS.values(), strict=False):
            boxes = convert(xy, far - xy)
            boxes[0] = [[300, 200, 20, 20], [0, 0, 1.002, 0.5]][seed % 2]
            assert words in other_convention(boxes, sizes)


@pytest.mark.parametrize(
    ("candidates", "truth"),
    [
        ("yolox_nano/candidates.npz", "yolox_nano/val2017_boxes.json"),
        ("candidates/nanodet.npz", "yolox_nano/val2017_boxes.json"),
        ("candidates/bccd_fcos.npz", "bccd/val.json"),
        ("candidates/nuclei_mask_rcnn.npz", "nuclei/val.json"),
    ],
)
def test_real_detectors_pass_and_their_other_conventions_do_not(data, tmp_path, candidates, truth):
    dataset, stored = read_dataset(Source(data / truth), check_images=False), np.load(data / candidates)
    columns = np.repeat(stored["image_ids"], np.diff(stored["offsets"])), stored["category_ids"], stored["scores"]
    corners = stored["boxes"][:8000].astype(float)
    xy, wh = corners[:, :2], corners[:, 2:] - corners[:, :2]

    def read_as(*boxes):
        fields = ("bbox", "image_id", "category_id", "score")
        values = zip(np.hstack(boxes).tolist(), *(column[:8000].tolist() for column in columns), strict=True)
        return read_results(save(tmp_path / "found.json", [dict(zip(fields, v, strict=True)) for v in values]), dataset)

    assert len(read_as(xy, wh)) == len(xy)
    longer = dataset.sizes[read_as(xy, wh).image].max(axis=1, keepdims=True)
    for words, boxes in (
        ("x1, y1", (xy, xy + wh)),
        ("centre", (xy + wh / 2, wh)),
        ("fractions", (xy / 640, wh / 640)),
        ("resized", (xy * 416 / longer, wh * 416 / longer)),
    ):
        with pytest.raises(UserError, match=words):
            read_as(*boxes)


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
        (["2.jpg", "1.jpg"], [2, 1], {}),
        (["2.jpg", "1.jpg"], [1, 2], {}),
        (["0007.jpg", "0009.png"], [7, 9], {}),
        (["left.jpg", "right.rf.a1.jpg"], ["left", "right.rf.a1"], {}),
        (["a/0.jpg", "b/0.jpg"], ["C:\\data\\a\\0.jpg", "/data/b/0.jpg"], {}),
        (["a/0.jpg", "b/0.jpg"], [1, 2], {"file_name": ["0.jpg", "0.jpg"]}),
    ],
)
def test_image_ids_may_be_the_files_names(tmp_path, files, ids, more):
    assert evaluate_files(*named(tmp_path, files, ids, **more), "bbox").summary["AP"] == pytest.approx(1)


def test_a_name_that_two_images_share_is_refused(tmp_path):
    with pytest.raises(UserError, match="just one of its images"):
        evaluate_files(*named(tmp_path, ["a/x.jpg", "b/x.jpg"], ["x", "x"]), "bbox")


def test_labels_from_zero_do_not_pass_for_roboflows_ids(tmp_path):
    contents = sample()
    for category in contents["categories"]:
        category["supercategory"] = "parts"
    contents["categories"].insert(0, {"id": 0, "name": "parts", "supercategory": "none"})
    found = [row | {"category_id": row["category_id"] - 1, "score": 1} for row in contents["annotations"]]
    with pytest.raises(UserError, match="not the model's labels"):
        read_results(save(tmp_path / "found.json", found), read(tmp_path, contents))


@pytest.mark.parametrize("key", ["class", "category_name"])
def test_class_names_win_over_ids_in_another_order(tmp_path, key):
    contents = sample()
    found = [
        row | {"category_id": 3 - row["category_id"], key: ["Bolt", "écrou"][row["category_id"] - 1], "score": 1}
        for row in contents["annotations"]
    ]
    truth = save(tmp_path / "truth.json", contents)
    assert evaluate_files(truth, save(tmp_path / "found.json", found), "bbox").summary["AP"] == pytest.approx(1)
    found[0][key] = "screw"
    with pytest.raises(UserError, match="lacks the class 'screw'"):
        evaluate_files(truth, save(tmp_path / "found.json", found), "bbox")


def test_exchanged_classes_are_refused_and_confused_ones_are_not(tmp_path):
    contents, random = sample([f"{number}.jpg" for number in range(40)]), np.random.default_rng(0)
    dataset = read(tmp_path, contents)

    def read_with(relabel):
        found = [row | {"category_id": relabel(row["category_id"]), "score": 1} for row in contents["annotations"]]
        return read_results(save(tmp_path / "found.json", found), dataset)

    with pytest.raises(UserError, match="another order, as the detections of 'bolt' lie on 'écrou'"):
        read_with(lambda id_: 3 - id_)
    for relabel in (lambda _: 1, *[lambda _: int(random.integers(1, 3))] * 20):
        assert len(read_with(relabel)) == 80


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
    assert "LVIS" in scores.rules

    dataset, gains = read_dataset(Source(truth), check_images=False), scorer.tide_errors()["delta_ap"]
    errors = error_types(dataset, read_results(tmp_path / "found.json", dataset), "bbox", 300)
    assert errors == pytest.approx({name: gains[name] for name in errors})


def test_results_may_be_a_list_of_records_with_numpy_values(tmp_path):
    found = [{"image_id": np.int64(2), "category_id": 1, "bbox": np.float32([4, 4, 20, 10]), "score": np.float32(0.5)}]
    results = read_results(found, read(tmp_path, sample()))
    assert (results.image.tolist(), results.boxes.tolist()) == ([1], [[4, 4, 20, 10]])
