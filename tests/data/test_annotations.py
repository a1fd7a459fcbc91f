import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.formats import coco, folders
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from ciou_plugin.evaluation.metrics import evaluate
from ciou_plugin.evaluation.results import read_results
from tests.data.samples import HEIGHT, WIDTH, described, evaluate_files, read, sample, save, with_polygons

FIXED = "clean annotation_ids_from_zero annotation_ids_repeated annotation_ids_as_text references_as_text"
FIXED += " no_area_no_iscrowd iscrowd_null iscrowd_as_text byte_order_mark zero_size_box"


@pytest.fixture
def score_export(data):
    folder = data.parent / "cases/exports"
    return lambda name: evaluate_files(folder / f"{name}.json", folder / "results.json", "bbox")


@pytest.mark.parametrize("name", FIXED.split())
def test_a_faulty_export_gives_the_clean_files_result(score_export, capsys, name):
    assert score_export(name) == score_export("clean")
    assert ("annotation 9 (annotations[3]) has the empty box" in capsys.readouterr().err) == (name == "zero_size_box")
    assert score_export(name).summary["AP"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "message"),
    [("all_crowd", "every object is marked as a crowd"), ("unknown_image", "annotation 3 .* image id 7")],
)
def test_an_export_that_cannot_be_fixed_gets_a_message(score_export, name, message):
    with pytest.raises(UserError, match=f"{name}.json, {message}"):
        score_export(name)


@given(draws=st.data(), encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_any_spelling_of_a_file_reads_the_same(tmp_path_factory, draws, encoding):
    folder, contents = tmp_path_factory.mktemp("spelling"), with_polygons(sample())
    expected = described(read(folder, contents))
    spell = lambda value: draws.draw(st.sampled_from([int, float, str]))(value)  # noqa: E731
    shift = draws.draw(st.integers(-1, 10**6))
    for record in contents["images"] + contents["categories"]:
        record["id"] = spell(record["id"] + shift)
    for image in contents["images"]:
        image.update(width=spell(WIDTH), height=spell(HEIGHT))
    for record in contents["annotations"]:
        record.update({key: spell(record[key] + shift) for key in ("image_id", "category_id")})
        record["id"] = draws.draw(st.none() | st.integers(0, 1) | st.text(max_size=3))
        record["bbox"] = draws.draw(st.sampled_from([[], None, [spell(value) for value in record["bbox"]]]))
        record["area"] = draws.draw(st.sampled_from([None, 0, spell(record["area"])]))
        record["iscrowd"] = draws.draw(st.sampled_from([None, 0, 0.0, False, "0", "false", ""]))
        for key in draws.draw(st.sets(st.sampled_from(["id", "bbox", "area", "iscrowd"]))):
            del record[key]
    contents = {key: draws.draw(st.permutations(records)) for key, records in contents.items()}
    (folder / "other.json").write_text(json.dumps(contents, ensure_ascii=False, indent=1), encoding, newline="\r\n")
    assert described(read_dataset(Source(folder / "other.json"), check_images=False)) == expected


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["nan", "inf"])
KEYS = st.sampled_from(["size", "counts"])
JUNK = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=6) | st.dictionaries(KEYS, inner), max_leaves=8)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("section", ["images", "categories", "annotations", "results"])
@given(draws=st.data(), junk=JUNK, iou_type=st.sampled_from(["bbox", "segm"]))
def test_junk_in_any_field_gives_a_score_or_a_sentence(tmp_path_factory, section, draws, junk, iou_type):
    folder, contents = tmp_path_factory.mktemp("junk"), with_polygons(sample())
    contents["results"] = [record | {"score": 1} for record in contents["annotations"]]
    record = contents[section][0]
    record[draws.draw(st.sampled_from(list(record)))] = junk
    results = save(folder / "found.json", contents.pop("results"))
    try:
        scores = evaluate_files(save(folder / "truth.json", contents), results, iou_type)
    except UserError as error:
        assert str(folder) in str(error)
        assert "\n" not in str(error)
    else:
        assert 0.5 <= scores.summary["AP"] <= 1  # the other class is untouched


@pytest.mark.parametrize(
    ("section", "change", "message"),
    [
        ("annotations", {"category_id": 7}, "annotation 2 .* category id 7, which no category has"),
        ("annotations", {"bbox": [9, 9, -3, 4]}, "annotation 2 .* of negative size"),
        ("annotations", {"bbox": [1, 2, 3, 4, 30]}, "annotation 2 .* four numbers"),
        ("annotations", {"bbox": None}, "annotation 2 .* has the bbox null"),
        ("annotations", {"bbox": [0, 0, 1e30, 5]}, "annotation 2 .* four numbers"),
        ("annotations", {"bbox": [0, 0, "3,5", 5]}, r"annotations\[1\].bbox\[2\]"),
        ("annotations", {"iscrowd": "maybe"}, 'annotation 2 .* "maybe": write 0 or 1'),
        ("images", {"id": 1}, "image id 1 is used twice"),
        ("images", {"width": 10**6}, "limit is 65,535 pixels"),
        ("images", {"width": 2, "height": 2}, "wholly outside its image.*width and height"),
        ("categories", {"id": 1}, "category id 1 is used twice"),
        ("categories", {"name": "bolt"}, "categories 1 and 2 are both named 'bolt'"),
    ],
)
def test_a_fault_names_the_file_and_the_record(tmp_path, section, change, message):
    contents = sample()
    contents[section][1].update(change)
    with pytest.raises(UserError, match=f"labels.json.*{message}"):
        read(tmp_path, contents)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda x, y, w, h: [x / WIDTH, y / HEIGHT, w / WIDTH, h / HEIGHT], "in fractions of their images"),
        (lambda x, y, w, h: [x, y, x + w, y + h], "as two corners"),
    ],
)
def test_boxes_in_another_convention_are_refused(tmp_path, convert, message):
    contents = sample("abcde")
    for record in contents["annotations"]:
        record["bbox"] = convert(*record["bbox"])
    with pytest.raises(UserError, match=message):
        read(tmp_path, contents)
    found = save(tmp_path / "found.json", [record | {"score": 1} for record in contents["annotations"]])
    with pytest.raises(UserError, match=f"found.json.*{message}"):
        read_results(found, read(tmp_path, sample("abcde")))
    stated = contents | {"box_format": "xyxy" if "corners" in message else "xywhn"}
    assert read(tmp_path, stated).objects.boxes == pytest.approx(read(tmp_path, sample("abcde")).objects.boxes)


def test_a_repeated_annotation_counts_as_in_pycocotools_with_a_line(tmp_path, capsys):
    contents = sample()
    contents["annotations"].append(contents["annotations"][1] | {"id": 9})
    assert len(read(tmp_path, contents).objects) == 5
    assert "annotation 9 (annotations[4]) repeats an object" in capsys.readouterr().err


def test_many_crowds_are_pointed_out(tmp_path, capsys):
    contents = sample()
    contents["annotations"][0]["iscrowd"] = True
    assert read(tmp_path, contents).objects.crowd.tolist() == [True, False, False, False]
    assert "1 of 4 objects are marked as crowds" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "empty or cut short"),
        (json.dumps(sample()).encode()[:-20], "empty or cut short"),
        (b'{"images": [],\n"annotations": [],}', "line 2"),
        (json.dumps(sample(), ensure_ascii=False).encode("cp1252"), "not UTF-8"),
        (b'{"info": ' + b"[" * 10**5, "nested too deeply"),
        (b'{"images": [], "categories": []}', "there are no annotations"),
        (b'{"images": [], "categories": [], "annotations": []}', "there are no annotations"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_holds_no_data_set_says_why(tmp_path, data, message):
    (tmp_path / "labels.json").write_bytes(data)
    with pytest.raises(UserError, match=message):
        read_dataset(Source(tmp_path / "labels.json"))


def test_sizes_past_the_limits_are_refused(tmp_path):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(folders.MAX_FILE_BYTES + 1)  # sparse, so it takes no disk
    with pytest.raises(UserError, match="limit of 8 GiB"):
        read_dataset(Source(tmp_path / "huge.json"))
    categories = [{"id": id_, "name": str(id_)} for id_ in range(coco.MAX_CLASSES + 1)]
    with pytest.raises(UserError, match="limit of 20,000"):
        read(tmp_path, sample() | {"categories": categories})


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [
        ([], "has no segmentation"),
        ([[]], "has no segmentation"),
        ([[1, 2, 3, 4, 5, 6, 7]], "x, y pairs"),
        ([[0, 0, 1e9, 0, 5, 5]], "far beyond"),
        ([[0, 0, "nan", 0, 5, 5]], "far beyond"),
        ({"size": [WIDTH, HEIGHT], "counts": [WIDTH * HEIGHT]}, "on an image of height 48"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5]}, "run lengths"),
        ({"size": [HEIGHT, WIDTH], "counts": [5, 5000]}, "run lengths"),
        ({"size": [HEIGHT, WIDTH], "counts": "55"}, "run lengths"),
    ],
)
def test_a_faulty_mask_stops_a_mask_task_only(tmp_path, segmentation, message):
    contents = with_polygons(sample())
    contents["annotations"][1]["segmentation"] = segmentation
    assert described(read(tmp_path, contents)) == described(read(tmp_path, sample()))
    with pytest.raises(UserError, match=f"annotation 2 .*{message}"):
        read(tmp_path, contents, masks=True)


def test_a_missing_area_is_the_masks(tmp_path):
    contents = sample()
    contents["annotations"][0].update(area=None, segmentation=[[4, 4, 24, 4, 4, 14]])
    assert read(tmp_path, contents).objects.areas[0] == pytest.approx(100, abs=5)


@pytest.mark.parametrize("parent", ["hardware", "bolt"])
def test_roboflows_parent_category_is_no_class(tmp_path, parent):
    contents = sample()
    children = [category | {"supercategory": parent} for category in contents["categories"]]
    contents["categories"] = [{"id": 0, "name": parent, "supercategory": "none"}, *children]
    dataset = read(tmp_path, contents)
    assert (dataset.classes, dataset.category_ids) == (("bolt", "écrou"), (1, 2))


def test_a_class_without_objects_and_an_image_without_objects_stay(tmp_path):
    contents = sample()
    contents["categories"].append({"id": 3, "name": "washer", "supercategory": "none"})
    del contents["annotations"][2:]
    dataset = pickle.loads(pickle.dumps(read(tmp_path, with_polygons(contents), masks=True)))
    assert (dataset.classes[2], dataset.image_ids) == ("washer", (1, 2))


def test_given_classes_fix_the_order_and_may_be_a_subset(tmp_path, capsys):
    decomposed = "e\u0301crou"
    dataset = read(tmp_path, sample(), classes=[decomposed, "washer", "bolt"])
    assert (dataset.category_ids, dataset.objects.labels.tolist()) == ((2, None, 1), [2, 0, 2, 0])

    dataset = read(tmp_path, sample(), classes=["écrou"])
    assert "'bolt' are not the model's" in capsys.readouterr().err
    found = save(tmp_path / "found.json", [record | {"score": 1} for record in sample()["annotations"]])
    assert np.isclose(evaluate(read_results(found, dataset), "bbox").summary["AP"], 1)
    with pytest.raises(UserError, match=r"'écrou', which are not among the model's \('bolt', 'cat'\)"):
        read(tmp_path, sample(), classes=["bolt", "cat"])


@pytest.mark.parametrize(
    ("segmentation", "message"),
    [([[4, 4], [24, 4], [24, 14]], r"list of \[x, y\] points"), ([4, [24, 4], 24, 14, 4, 14], "not a flat list")],
)
def test_a_polygon_nested_otherwise_is_named_in_a_mask_task_only(tmp_path, segmentation, message):
    contents = with_polygons(sample())
    contents["annotations"][0] |= {"segmentation": segmentation, "area": None}
    assert described(read(tmp_path, contents)) == described(read(tmp_path, sample()))
    with pytest.raises(UserError, match=message):
        read(tmp_path, contents, masks=True)


@pytest.mark.parametrize(
    ("attributes", "box"),
    [
        ({"occluded": False, "rotation": 90.0}, [9, -1, 10, 20]),
        ({"rotation": "30"}, [2.84, -0.33, 22.32, 18.66]),
        ({"rotation": 0}, [4, 4, 20, 10]),
        (["rotation"], [4, 4, 20, 10]),
    ],
)
def test_a_rotated_box_gives_the_axis_aligned_box_around_it(tmp_path, attributes, box):
    contents = sample()
    contents["annotations"][0] |= {"attributes": attributes, "segmentation": []}
    objects = read(tmp_path, contents).objects
    assert [*objects.boxes[0], objects.areas[0]] == pytest.approx([*box, 200], abs=0.01)
    assert read(tmp_path, with_polygons(contents)).objects.boxes[0].tolist() == [4, 4, 20, 10]


def test_an_area_far_above_its_box_counts_as_missing(tmp_path):
    contents = sample()
    for record, area in zip(contents["annotations"], (WIDTH * HEIGHT, 400, WIDTH * HEIGHT, 90), strict=True):
        record["area"] = area
    contents["annotations"][2]["segmentation"] = [[4, 4, 24, 4, 4, 14]]
    assert read(tmp_path, contents).objects.areas.tolist() == [200, 400, pytest.approx(100, abs=5), 90]
