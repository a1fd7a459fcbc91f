"""What holds in every format."""

import json
import shutil
from pathlib import Path

import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.data.records import Source
from tests.data.samples import ground_truth, load, pycocotools_scores, save
from tests.data.writers import write, write_voc, write_yolo

every_format = pytest.mark.parametrize("write", [write_yolo, write_voc])


@every_format
def test_bccd_has_the_same_ground_truth_in_every_format(data, tmp_path, write):
    write(data / "bccd", tmp_path)
    assert list(map(ground_truth, load(tmp_path))) == list(map(ground_truth, load(data / "bccd")))


@every_format
def test_a_split_is_read_again_from_its_stored_path_and_from_a_copy(coco, tmp_path, write):
    write(coco, tmp_path / "here")
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    for split, copy in zip(load(tmp_path / "here"), load(tmp_path / "there"), strict=True):
        again = read_dataset(Source(Path(str(split.path.resolve()))))
        assert fingerprint(again) == fingerprint(split) == fingerprint(copy)


@every_format
def test_results_are_scored_by_file_stems_and_category_ids_from_1(command, coco, tmp_path, write):
    place = write(coco, tmp_path / "other")
    boxes = {1: [4, 4, 20, 10], 2: [30, 20, 16, 24]}
    rows = [{"image_id": i, "category_id": c, "bbox": box, "score": 1} for i in (7, "é") for c, box in boxes.items()]
    for truth in {place, tmp_path / "other"}:
        scores = json.loads(command("eval", truth, save(tmp_path / "found.json", rows), "--json"))
        assert scores["bbox"]["AP"] == pytest.approx(1)


def test_eval_says_which_folder_it_read(ciou, coco, tmp_path):
    done = ciou("eval", write_yolo(coco, tmp_path / "set"), save(tmp_path / "found.json", []))
    assert f"4 objects in 2 images from {tmp_path}/set/images/val" in done.stderr


@every_format
def test_check_counts_the_objects_and_changes_nothing(command, coco, tmp_path, write):
    place = write(coco, tmp_path / "other")
    before = sorted(tmp_path.rglob("*"))
    report = json.loads(command("data", "check", place, "--json"))
    assert [each["classes"] for each in report["splits"]] == [{"bolt": 3, "écrou": 3}, {"bolt": 2, "écrou": 2}]
    assert (report["faults"], sorted(tmp_path.rglob("*"))) == ([], before)


@pytest.mark.parametrize(
    ("write", "layout"),
    [
        (write_yolo, {"images": "images", "labels": "labels", "polygons": True}),
        (write_voc, {"images": "", "annotations": ""}),
    ],
)
def test_a_folder_with_one_split_is_split(command, coco, tmp_path, write, layout):
    write(coco, tmp_path / "other", **layout)
    assert "ciou data split" in command("data", "check", tmp_path / "other")
    command("data", "split", tmp_path / "other", "-o", tmp_path / "new", "--val-fraction", 0.4)
    train, val = map(ground_truth, load(tmp_path / "new", masks=write is write_yolo))
    assert len(val) == 2
    assert train | val == {name: each for split in load(coco) for name, each in ground_truth(split).items()}


def test_a_split_of_yolo_labels_keeps_its_ids_and_masks_and_serves_pycocotools(command, coco, tmp_path):
    write_yolo(coco, tmp_path / "set", images="images", labels="labels", polygons=True)
    write(tmp_path / "set/labels/a.txt", "0 .5 .5 .25 .25\n" * 2)
    command("data", "split", tmp_path / "set", "-o", tmp_path / "new")
    parts = [json.loads((tmp_path / f"new/{split}.json").read_text()) for split in ("train", "val")]
    records = [record for part in parts for record in part["annotations"]]
    assert {record["image_id"] for record in records} == {"a", "b b", "c.v2", 7, "é"}
    assert [record["image_id"] for record in records if "segmentation" not in record] == ["a"]
    found = [record | {"score": 1} for record in parts[1]["annotations"]]
    assert pycocotools_scores(parts[1], found, "bbox")[0][0] == pytest.approx(1)


def test_a_folder_in_two_formats_is_read_as_coco_unless_the_yaml_is_named(coco):
    yaml = write_yolo(coco, coco)
    assert [load(place)[1].path.name for place in (coco, yaml)] == ["val.json", "data.yaml"]


@every_format
def test_a_repeated_object_is_dropped_with_a_line(coco, same_as_coco, tmp_path, capsys, write):
    shutil.copytree(coco, doubled := tmp_path / "doubled")
    contents = json.loads((coco / "val.json").read_text())
    save(doubled / "val.json", contents | {"annotations": contents["annotations"] * 2})
    assert same_as_coco(load(write(doubled, tmp_path / "other")))
    assert "repeats an object" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["converter_settings.json", "train_config.json", "val_results.json"])
def test_a_stray_json_file_hides_no_labels(command, coco, tmp_path, name):
    write_yolo(coco, tmp_path / "set", images="obj", labels="obj")
    save(tmp_path / "set" / name, {"images": "obj", "categories": ["bolt"]})
    (split,) = json.loads(command("data", "check", tmp_path / "set", "--json"))["splits"]
    assert (split["images"], split["objects"]) == (5, 10)


def test_check_says_what_it_read_and_names_the_labels_that_it_did_not_use(command, coco, tmp_path):
    folder = write_yolo(coco, tmp_path / "set").parent
    spare = [
        write(folder / "labels/old/x.txt", "0 .5 .5 .1 .1"),
        write(folder / "voc/x.xml", "<annotation></annotation>"),
    ]
    write(folder / "README.txt", "2024 was the year")
    report = json.loads(command("data", "check", folder, "--json"))
    assert report["unread_labels"] == list(map(str, spare))
    text = command("data", "check", folder)
    assert f"val: images in {folder}/images/val; labels in {folder}/labels/val" in text
    assert f"in {folder}/labels/old are not used: x.txt" in text
