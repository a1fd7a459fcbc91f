import json
import os
import shutil

import numpy as np
import pytest
from PIL import Image

from ciou_plugin.data.check import survey
from ciou_plugin.data.dataset import fingerprint, read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from tests.data.samples import HEIGHT, WIDTH, described, export, load, paint, sample, save, with_polygons

# The annotation file and the image folder of the training split, then of the validation split.
LAYOUTS = {
    "coco": "annotations/instances_train2017.json train2017 annotations/instances_val2017.json val2017",
    "coco under images": "annotations/instances_train.json images/train annotations/instances_val.json images/val",
    "roboflow": "train/_annotations.coco.json train valid/_annotations.coco.json valid",
    "cvat": "annotations/instances_Train.json images/Train annotations/instances_Validation.json images/Validation",
    "fiftyone": "train/labels.json train/data validation/labels.json validation/data",
    "label studio": "train/result.json train/images val/result.json val/images",
    "in a wrapper": "set/train/_annotations.coco.json set/train set/valid/_annotations.coco.json set/valid",
    "folders named alike": "train.json train_images val.json valid",
    "train and test": "train.json train test.json test",
}
SINGLE = {
    "cvat": ("annotations/instances_default.json", "images/default"),
    "label studio": ("result.json", "images"),
    "fiftyone": ("labels.json", "data"),
    "roboflow": ("train/_annotations.coco.json", "train"),
}


def contents_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_leads_to_its_own_images_and_is_left_unchanged(tmp_path, layout):
    train_file, train_images, val_file, val_images = LAYOUTS[layout].split()
    export(tmp_path, sample(), train_file, train_images)
    export(tmp_path, sample(), val_file, val_images)  # the same names, for other pictures
    for stray in ("annotations/captions_val2017.json", "annotations/person_keypoints_train2017.json", "._val.json"):
        save(tmp_path / stray, {})
    before = contents_of(tmp_path)
    train, val = load(tmp_path)
    assert [split.images[0].path.parent for split in (train, val)] == [tmp_path / train_images, tmp_path / val_images]
    assert contents_of(tmp_path) == before


@pytest.mark.parametrize(("name", "sizes"), [("coco", (96, 250)), ("bccd", (205, 87)), ("nuclei", (150, 50))])
def test_the_real_folders_are_read(data, name, sizes):
    assert tuple(len(split.images) for split in load(data / name)) == sizes


@pytest.mark.parametrize("layout", SINGLE)
def test_one_split_is_scored_only_when_a_flag_names_it(tmp_path, capsys, layout):
    source = export(tmp_path, sample(), *SINGLE[layout])
    with pytest.raises(UserError, match=r"only one split.*ciou data split.*--val-annotations"):
        find_split(DataSpec(tmp_path), "val")
    load(tmp_path, train_annotations=source.annotations, val_annotations=source.annotations.relative_to(tmp_path))
    assert "AP will be higher" in capsys.readouterr().err


def test_an_ambiguous_folder_asks_for_a_flag(tmp_path):
    for name in ("train", "val_day", "val_night"):
        export(tmp_path, sample(), f"{name}.json", f"pictures_{name}")
    with pytest.raises(UserError, match=r"val_day.json, val_night.json.*--val-annotations"):
        load(tmp_path)
    flags = {"val_annotations": tmp_path / "val_day.json", "train_images": tmp_path / "pictures_train"}
    with pytest.raises(UserError, match=r"image 1 \('a.jpg'\) is not in.*--val-images"):
        load(tmp_path, **flags)
    assert load(tmp_path, **flags, val_images=tmp_path / "pictures_val_day")[1].path.name == "val_day.json"


@pytest.mark.parametrize("copied", [False, True])
def test_a_found_validation_split_may_not_hold_the_training_images(tmp_path, copied):
    export(tmp_path, sample(), "train.json", "train" if copied else "images")
    save(tmp_path / "val.json", sample())
    if copied:
        shutil.copytree(tmp_path / "train", tmp_path / "val")
    with pytest.raises(UserError, match="same picture as the training image"):
        load(tmp_path)


def test_splits_are_matched_by_class_name(tmp_path):
    export(tmp_path, sample(), "train.json", "train")
    val = sample()
    val["categories"] = [{"id": 0, "name": "écrou"}, {"id": 5, "name": "unused"}, {"id": 1, "name": "bolt"}]
    for annotation in val["annotations"]:
        annotation["category_id"] %= 2
    export(tmp_path, val, "val.json", "val")
    train, validation = load(tmp_path)
    assert (validation.classes, validation.category_ids) == (train.classes, (1, 0))
    assert described(validation) == described(train)

    val["categories"][2]["name"] = "Bo_lt"
    save(tmp_path / "val.json", val)
    assert described(load(tmp_path)[1]) == described(train)

    val["categories"][2]["name"] = "screw"
    save(tmp_path / "val.json", val)
    with pytest.raises(UserError, match=r"'screw', which .*train.json does not list"):
        load(tmp_path)


@pytest.mark.parametrize(
    "name",
    [
        "day 1\\é.jpg",
        "images/day 1/é.jpg",
        "C:\\Users\\someone\\images\\day 1\\é.jpg",
        "../../label-studio/media/upload/day 1/é.jpg",
        "/data/local-files/?d=day%201/%C3%A9.jpg",
        "s3://bucket/day 1/é.jpg",
        "day 1/e\u0301.jpg",
    ],
)
def test_an_exporters_own_folders_are_seen_through(tmp_path, name):
    picture = paint(tmp_path / "images/day 1/é.jpg")
    paint(tmp_path / "images/é.jpg")
    assert read_dataset(Source(save(tmp_path / "result.json", sample([name])))).images[0].path == picture


def test_a_missing_image_does_not_send_the_reader_to_another_folder(tmp_path):
    source = export(tmp_path / "mine", sample())
    export(tmp_path, sample())
    (tmp_path / "mine/images/a.jpg").unlink()
    with pytest.raises(UserError, match=r"image 1 .* is not in .*mine/images"):
        read_dataset(source)


def test_two_names_may_not_collapse_into_one_file(tmp_path):
    paint(tmp_path / "images/1.jpg")
    with pytest.raises(UserError, match="both lead to"):
        read_dataset(Source(save(tmp_path / "labels.json", sample(["day/1.jpg", "night/1.jpg"]))))


@pytest.mark.parametrize("suffix", ["jpg", "png", "bmp", "tif", "webp"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.9])
def test_a_truncated_image_is_named(tmp_path, suffix, kept):
    source = export(tmp_path, sample([f"a.{suffix}"]))
    picture = read_dataset(source).images[0].path
    os.truncate(picture, int(kept * picture.stat().st_size))
    with pytest.raises(UserError, match=f"image 1 .'a.{suffix}'. cannot be read"):
        read_dataset(source)


@pytest.mark.parametrize("progressive", [False, True])
def test_a_jpeg_that_is_overwritten_in_the_middle_stops_training(tmp_path, progressive):
    for split in ("train", "val"):
        export(tmp_path, sample(), f"{split}.json", split)
    random, picture = np.random.default_rng(0), tmp_path / "train/a.jpg"
    Image.fromarray(random.integers(256, size=(HEIGHT, WIDTH, 3), dtype=np.uint8)).save(
        picture, progressive=progressive
    )
    load(tmp_path)
    data = picture.read_bytes()
    picture.write_bytes(data[:-900] + random.bytes(800) + data[-100:])
    with pytest.raises(UserError, match=r"'a.jpg'\) cannot be read"):
        load(tmp_path)


def test_bytes_after_the_end_of_a_jpeg_are_no_fault(tmp_path):
    source = export(tmp_path, sample())
    with (tmp_path / "images/a.jpg").open("ab") as file:
        file.write(b"a phone's trailer")
    assert len(read_dataset(source).images) == 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
def test_sizes_are_those_after_exif_rotation(tmp_path, name):
    source = export(tmp_path, sample([name]))
    paint(tmp_path / "images" / name, (HEIGHT, WIDTH), orientation=6)
    assert read_dataset(source).images[0][1:3] == (WIDTH, HEIGHT)
    paint(tmp_path / "images" / name, orientation=6)
    with pytest.raises(UserError, match="given as 64 x 48 but is 48 x 64 after its EXIF rotation"):
        read_dataset(source)
    paint(tmp_path / "images" / name, (32, 24))
    with pytest.raises(UserError, match="given as 64 x 48 but is 32 x 24: use the images that were annotated"):
        read_dataset(source)


def test_a_turn_that_no_size_confirms_is_pointed_out(tmp_path, capsys):
    source = export(tmp_path, sample())
    paint(tmp_path / "images/a.jpg", orientation=3)
    read_dataset(source)
    assert "image 1 ('a.jpg') is turned or mirrored by its EXIF orientation" in capsys.readouterr().err
    paint(tmp_path / "images/b.jpg", (HEIGHT, WIDTH), orientation=6)
    read_dataset(source)
    assert not capsys.readouterr().err


def test_a_missing_size_comes_from_the_file(tmp_path):
    contents = with_polygons(sample())
    del contents["images"][0]["width"], contents["images"][0]["height"]
    assert read_dataset(export(tmp_path, contents), masks=True).images[0][1:3] == (WIDTH, HEIGHT)


def test_the_fingerprint_follows_labels_and_pixels_but_not_the_place(tmp_path):
    contents = sample()
    source = export(tmp_path / "here", contents)
    seen = [fingerprint(read_dataset(source))]
    shutil.copytree(tmp_path / "here", tmp_path / "there", copy_function=shutil.copyfile)
    assert fingerprint(read_dataset(Source(tmp_path / "there/labels.json"))) == seen[0]
    contents["annotations"][0]["bbox"][0] += 1
    seen.append(fingerprint(read_dataset(Source(save(source.annotations, contents)))))
    shutil.copyfile(tmp_path / "here/images/a.jpg", tmp_path / "here/images/b.jpg")
    seen.append(fingerprint(read_dataset(source)))
    assert len(set(seen)) == 3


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
    export(tmp_path / "export", sample([f"{number}.jpg" for number in range(10)]), *SINGLE["cvat"])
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


@pytest.mark.parametrize("exif", [b"Exif\0\0no TIFF header", b"Exif\0\0II*\0"])
def test_a_whole_jpeg_with_broken_exif_is_read_as_it_is_stored(tmp_path, exif):
    source = export(tmp_path, sample())
    Image.new("RGB", (WIDTH, HEIGHT)).save(tmp_path / "images/a.jpg", exif=exif, dpi=(72, 72))
    assert read_dataset(source).images[0][1:3] == (WIDTH, HEIGHT)


@pytest.mark.parametrize(
    "names",
    [
        ["day1/000.jpg", "day2/000.jpg"],
        ["001.jpg", "day2/000.jpg"],
        ["day2/000.jpg"],
        ["/old/day1/000.jpg", "/old/day2/000.jpg"],
    ],
)
def test_a_missing_folder_does_not_lead_to_another_picture_of_that_name(tmp_path, names):
    for name in ("day1/000.jpg", "000.jpg", "001.jpg"):
        paint(tmp_path / "images" / name)
    with pytest.raises(UserError, match=r"day2/000.jpg'\) is not in .*may be another picture: restore the folder"):
        read_dataset(Source(save(tmp_path / "labels.json", sample(names))))


def test_a_folder_that_was_renamed_can_be_named(tmp_path):
    picture = paint(tmp_path / "images/000.jpg")
    source = Source(save(tmp_path / "labels.json", sample(["day2/000.jpg"])), picture.parent)
    assert read_dataset(source).images[0].path == picture


@pytest.mark.parametrize("name", ["biometrics", "lab_results", "predictions", "stuff"])
def test_a_word_in_its_name_does_not_hide_an_annotation_file(tmp_path, name):
    for split in ("train", "val"):
        export(tmp_path, sample(), f"{name}_{split}.json", split)
    save(tmp_path / "val_results.json", [{"image_id": 1}])
    save(tmp_path / "val/metrics.json", {"annotations": "val.json"})
    assert [split.path.stem for split in load(tmp_path)] == [f"{name}_train", f"{name}_val"]


def test_a_labelme_folder_is_named_in_one_line(command, tmp_path):
    for number in range(3):
        paint(tmp_path / f"{number}.png")
        file = save(tmp_path / f"{number}.json", {"version": "5.2.1", "shapes": [], "imagePath": f"{number}.png"})
    for arguments in (["data", "check", tmp_path], ["eval", file, file]):
        said = command(*arguments, refused=True)
        assert "holds LabelMe annotations" in said and "\n" not in said
