import pytest

from ciou_plugin.data.layout import DataSpec, find_split
from ciou_plugin.errors import UserError
from tests.data.samples import contents_of, export, load, paint, sample, save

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
    with pytest.raises(UserError, match=r"only one split.*ciou data split.*`val_annotations`"):
        find_split(DataSpec(tmp_path), "val")
    load(tmp_path, train_annotations=source.annotations, val_annotations=source.annotations.relative_to(tmp_path))
    assert "AP will be higher" in capsys.readouterr().err


def test_an_ambiguous_folder_asks_for_a_flag(tmp_path):
    for name in ("train", "val_day", "val_night"):
        export(tmp_path, sample(), f"{name}.json", f"pictures_{name}")
    with pytest.raises(UserError, match=r"val_day.json, val_night.json.*`val_annotations`"):
        load(tmp_path)
    flags = {"val_annotations": tmp_path / "val_day.json", "train_images": tmp_path / "pictures_train"}
    with pytest.raises(UserError, match=r"image 1 \('a.jpg'\) is not in.*`val_images`"):
        load(tmp_path, **flags)
    assert load(tmp_path, **flags, val_images=tmp_path / "pictures_val_day")[1].path.name == "val_day.json"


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
        assert "LabelMe needs labelme2coco" in said and "\n" not in said


def test_the_test_split_is_found_and_never_stands_for_another(tmp_path):
    for split in ("train", "val"):
        export(tmp_path, sample(), f"{split}.json", split)
    with pytest.raises(UserError, match="no test split"):
        find_split(DataSpec(tmp_path), "test")
    with pytest.raises(UserError, match="leave out `split`"):
        find_split(DataSpec(val_annotations=tmp_path / "val.json"), "test")
    test = export(tmp_path, sample(), "test.json", "test")
    for spec in (DataSpec(tmp_path), DataSpec(val_annotations=tmp_path)):
        assert find_split(spec, "test").annotations == test.annotations
