import shutil
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from tests.data.samples import HEIGHT, WIDTH, ground_truth, load, paint
from tests.data.writers import write, write_yolo

NAMES = "nc: 2\nnames: ['bolt', 'écrou']\n"
ROBOFLOW = {"images": "{split}/images", "labels": "{split}/labels"}


@pytest.mark.parametrize(
    ("layout", "file", "text"),
    [
        ({}, "data.yaml", "path: .\ntrain: images/train\nval: images/val\ntest:\n"),
        ({}, "set.yml", "path: ../datasets/moved  # root\ntrain: images/train/\nvalidation: ./images/val\n"),
        ({}, "data.yaml", "path: /content/gone\ntrain: [images/train]\nval:\n  - images/val\n"),
        ({}, "data.yaml", "train: C:\\Users\\me\\set\\images\\train\nval: C:\\Users\\me\\set\\images\\val\n"),
        ({}, "configs/data.yaml", "path: ..\ntrain: images/train\nval: images/val\n"),
        (ROBOFLOW, "data.yaml", "train: ../train/images\nval: ../val/images\ntest: ../test/images\n"),
        (ROBOFLOW, "data.yaml", "train: Bolts-1/train\nval: Bolts-1/val\nroboflow:\n  version: 1\n"),
        ({"images": "{split}", "labels": "{split}"}, "data.yaml", "train: train\nval: val\n"),
        (
            {"images": "Images/{split}/day", "labels": "Labels/{split}/day"},
            "a.yaml",
            "train: Images/train\nval: Images/val\n",
        ),
    ],
)
def test_each_way_to_name_the_folders_gives_the_same_data(coco, same_as_coco, tmp_path, layout, file, text):
    write_yolo(coco, tmp_path / "set", **layout).unlink()
    yaml = write(tmp_path / "set" / file, text + NAMES)
    write(tmp_path / "set/hyp.yaml", "lr0: 0.01\n")
    assert same_as_coco(load(yaml))
    assert same_as_coco(load(tmp_path / "set"))
    assert same_as_coco(load(None, train_annotations=yaml, val_annotations=yaml))


@pytest.mark.parametrize("prefix", ["./images", "images", "data/images", "{root}/images", "D:\\old\\images"])
def test_a_split_may_be_a_text_file_of_paths(coco, same_as_coco, tmp_path, prefix):
    folder = tmp_path / "set"
    write_yolo(coco, folder, images="images", labels="labels")
    for split, dataset in zip(("train", "val"), load(coco), strict=True):
        write(folder / f"{split}.txt", "".join(f"{prefix.format(root=folder)}/{name}\r\n" for name in dataset.names))
    yaml = write(folder / "data.yaml", "train: train.txt\nval: val.txt\n" + NAMES)
    assert same_as_coco(load(folder))
    assert same_as_coco(load(folder, val_images=folder / "images"))
    (folder / "images/007.jpg").unlink()
    with pytest.raises(UserError, match=r"007.jpg'\) is not in"):
        read_dataset(Source(yaml))


@pytest.mark.parametrize(
    ("layout", "files"),
    [
        ({}, ["classes.txt"]),
        ({}, ["labels/train/classes.txt", "labels/val/classes.txt"]),
        ({"images": "obj_{split}_data", "labels": "obj_{split}_data"}, ["obj.names"]),
        ({"images": "{split}", "labels": "{split}"}, ["train/_darknet.labels", "val/_darknet.labels"]),
    ],
)
def test_a_file_of_class_names_serves_in_place_of_the_yaml(coco, same_as_coco, tmp_path, capsys, layout, files):
    write_yolo(coco, tmp_path / "set", **layout).unlink()
    for file in files:
        write(tmp_path / "set" / file, "bolt\nécrou\n")
    assert same_as_coco(load(tmp_path / "set"))
    assert not capsys.readouterr().err


def test_linked_images_keep_their_labels(coco, same_as_coco, tmp_path):
    yaml = write_yolo(coco, tmp_path / "set")
    (tmp_path / "set/images").rename(tmp_path / "disk")
    (tmp_path / "set/images").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/val/again").symlink_to(tmp_path / "disk/val")
    assert same_as_coco(load(yaml))


def test_the_test_split_is_named_after_a_hash_and_may_have_no_labels(coco, tmp_path):
    yaml = write_yolo(coco, tmp_path / "set")
    write(yaml, "test: images/test\n" + yaml.read_text(encoding="utf-8"))
    paint(tmp_path / "set/images/test/t.jpg")
    dataset = read_dataset(Source(Path(f"{yaml}#test")), unlabelled=True)
    assert (dataset.image_ids, dataset.classes, dataset.labelled) == (("t",), ("bolt", "écrou"), False)
    assert load(yaml, val_annotations=Path(f"{yaml}#train"))[1].image_ids == ("a", "b b", "c.v2")


def test_polygons_give_boxes_and_masks(coco, same_as_coco, tmp_path):
    splits = load(write_yolo(coco, tmp_path / "set", polygons=True), masks=True)
    assert same_as_coco(splits)
    assert msgspec.json.decode(splits[1].objects.masks[0]) == [[4, 4, 24, 4, 24, 14, 4, 14]]
    with pytest.raises(UserError, match=r"line 1 of .*a.txt has no segmentation"):
        load(write_yolo(coco, tmp_path / "boxes"), masks=True)


def test_an_image_with_no_labels_is_background(coco, tmp_path, capsys):
    yaml = write_yolo(coco, tmp_path / "set")
    (tmp_path / "set/labels/train/a.txt").rename(tmp_path / "set/labels/train/lost.txt")
    write(tmp_path / "set/labels/train/b b.txt", "\n")
    assert [len(each[2]) for each in ground_truth(load(yaml)[0]).values()] == [0, 0, 2]
    said = capsys.readouterr().err
    assert "'a.jpg' has no label file" in said and "lost.txt has no image" in said
    shutil.rmtree(tmp_path / "set/labels")
    with pytest.raises(UserError, match="no annotations: put the labels of"):
        load(yaml)


def one_image(folder, labels, settings="names: [bolt, 'no']\n", **picture):
    paint(folder / "images/a.jpg", **picture)
    write(folder / "labels/a.txt", labels)
    return read_dataset(Source(write(folder / "data.yaml", "val: images\n" + settings)), check_images=False)


def test_fractions_are_of_the_upright_image(tmp_path):
    dataset = one_image(tmp_path, "1.0\t.5 0.5 5e-1 1 \r\n\r\n", size=(HEIGHT, WIDTH), orientation=6)
    assert (dataset.objects.boxes.tolist(), dataset.objects.labels.tolist()) == ([[16, 0, 32, 48]], [1])


def test_keypoints_are_not_taken_for_a_polygon(tmp_path):
    dataset = one_image(tmp_path, "0 .5 .5 .5 1 .1 .1 2 .9 .9 2", "kpt_shape: [2, 3]\nnames: [no, 010]\n")
    assert (dataset.objects.boxes.tolist(), dataset.classes) == ([[16, 0, 32, 48]], ("no", "010"))


@pytest.mark.parametrize(
    "line",
    [
        "0 32 24 8 8",
        "0 .5 .5 .2 .2 .9",
        "bolt .5 .5 .2 .2",
        "0 0,5 0,5 0,2 0,2",
        "0",
        "0 .5 .5 -.2 .2",
        "0 .5 nan .2 .2",
    ],
)
def test_a_faulty_line_is_named(tmp_path, line):
    with pytest.raises(UserError, match=rf"line 2 of .*a.txt is '{line}': write `class x_centre"):
        one_image(tmp_path, f"0 .5 .5 .2 .2\n{line}\n")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("names: [bolt]\n", "line 1 of .* has the class 1, which has no name"),
        ("nc: 3\nnames: [a, b]\n", "`nc: 3` but 2 names"),
        ("names: [a, b\n", "not valid YAML"),
        ("names: {a: b}\n", "no YOLO data file"),
        ("names: [a, a]\n", None),
        ("names: [a, b]\nval: images/val\n", "`val: images/val`, which is not there"),
    ],
)
def test_a_faulty_yaml_is_named(tmp_path, settings, message):
    with pytest.raises(UserError, match=message or "both named 'a'"):
        one_image(tmp_path, "1 .5 .5 .2 .2\n0 .5 .5 .2 .2\n", settings)


SPANS = st.tuples(st.integers(0, 95), st.integers(5, 100)).map(lambda a: (a[0] / 100, min(sum(a), 100) / 100))


@given(st.lists(st.tuples(SPANS, SPANS), min_size=10, max_size=20))
def test_boxes_within_their_image_are_never_taken_for_another_convention(tmp_path_factory, boxes):
    lines = (f"0 {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n" for (x1, x2), (y1, y2) in boxes)
    assert len(one_image(tmp_path_factory.mktemp("boxes"), "".join(lines)).objects) == len(boxes)


@pytest.mark.parametrize("convention", ["x1 y1 x2 y2", "left top width height"])
def test_boxes_in_another_convention_are_refused(data, tmp_path, convention):
    boxes = load(data / "bccd")[1].objects.boxes / (640, 480, 640, 480)
    boxes[:, 2:] += boxes[:, :2] * (convention == "x1 y1 x2 y2")
    with pytest.raises(UserError, match=f"the lines look like `class {convention}`"):
        one_image(tmp_path, "".join(f"0 {a} {b} {c} {d}\n" for a, b, c, d in boxes))
