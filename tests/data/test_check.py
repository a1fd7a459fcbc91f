import json

import pytest

from ciou_plugin.data.check import survey
from ciou_plugin.data.layout import DataSpec
from tests.data.samples import contents_of, export, load, sample, save, with_polygons


def test_check_lists_every_fault_and_the_class_counts(ciou, tmp_path):
    export(tmp_path, sample(), "train.json", "train")
    contents = with_polygons(sample())
    contents["annotations"][0]["image_id"] = 7
    contents["annotations"][1]["bbox"][2] = 0
    contents["annotations"][2]["segmentation"] = []
    export(tmp_path, contents, "val.json", "val")
    (tmp_path / "val/a.jpg").unlink()
    (tmp_path / "test.json").write_text("{")
    text = ciou("data", "check", tmp_path, status=1).stdout
    for fault in ("image id 7", "empty box", "('a.jpg') is not in", "for masks only", "test.json is not valid JSON"):
        assert fault in text
    report = json.loads(ciou("data", "check", tmp_path, "--json", status=1).stdout)
    assert [split["classes"] for split in report["splits"]] == [{"bolt": 2, "écrou": 2}, {"bolt": 1, "écrou": 1}]
    assert (report["ok"], [fault["fatal"] for fault in report["faults"]]) == (False, [True, True, False, False])


def test_a_single_export_passes_the_check_and_can_be_split(ciou, tmp_path):
    export(
        tmp_path / "export",
        sample([f"{number}.jpg" for number in range(10)]),
        "annotations/instances_default.json",
        "images/default",
    )
    before = contents_of(tmp_path / "export")
    assert "ciou data split" in ciou("data", "check", tmp_path / "export").stdout
    ciou("data", "split", "export", "-o", "new", "--val-fraction", 0.3, cwd=tmp_path)
    train, val = load(tmp_path / "new")
    assert (len(val.images), sorted(train.image_ids + val.image_ids)) == (3, list(range(1, 11)))
    assert len(train.objects) + len(val.objects) == 20
    assert contents_of(tmp_path / "export") == before
    assert "exists already" in ciou("data", "split", "export", "-o", "new", cwd=tmp_path, status=1).stderr


def test_check_takes_one_file_named_as_both_splits(tmp_path):
    file = export(tmp_path, sample()).annotations
    report = survey(DataSpec(train_annotations=file, val_annotations=file))
    assert report.ok and [each.split for each in report.splits] == ["train", "val"]
    assert "same picture" in str(report.faults[0])


@pytest.mark.parametrize("contents", [sample() | {"annotations": []}, {"images": sample()["images"]}])
def test_an_unlabelled_test_split_is_noted_and_fails_no_check(ciou, tmp_path, contents):
    for split in ("train", "val"):
        export(tmp_path, sample(), f"{split}.json", split)
    export(tmp_path, contents, "test.json", "test")
    text = ciou("data", "check", tmp_path).stdout
    assert "Note:" in text and "No fault in these files stops a run" in text
    (tmp_path / "val.json").unlink()  # now the test split would be scored
    assert not survey(DataSpec(tmp_path)).ok


def test_check_names_images_that_have_no_file_name_in_either_split(tmp_path):
    contents = sample()
    export(tmp_path, contents, "train.json")
    del contents["images"][0]["file_name"]
    for split in ("train", "val"):
        save(tmp_path / f"{split}.json", contents)
    assert sum('has no "file_name"' in str(fault) for fault in survey(DataSpec(tmp_path)).faults) == 2
