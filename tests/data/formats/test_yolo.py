import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.layout import DataSpec, find_split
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
        ({}, ["classes.txt", "obj.names"]),
        ({}, ["labels/train/classes.txt"]),
        (ROBOFLOW, ["train/labels/classes.txt"]),
        ({"images": "{split}", "labels": "{split}"}, ["train/classes.txt"]),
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
    assert (dataset.image_ids, dataset.classes, len(dataset.objects)) == (("t",), ("bolt", "écrou"), 0)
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
    assert "'a.jpg' has no label file" in said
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
        "0 .1 .1 .5 .1 .3 .5 .9",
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


@given(st.lists(st.tuples(SPANS, SPANS), min_size=10, max_size=20, unique=True))
def test_boxes_within_their_image_are_never_taken_for_another_convention(tmp_path_factory, boxes):
    lines = (f"0 {(x1 + x2) / 2} {(y1 + y2) / 2} {x2 - x1} {y2 - y1}\n" for (x1, x2), (y1, y2) in boxes)
    assert len(one_image(tmp_path_factory.mktemp("boxes"), "".join(lines)).objects) == len(boxes)


@pytest.mark.parametrize("box_format", ["xyxy", "xywh"])
def test_boxes_that_fit_only_in_another_format_ask_for_it(tmp_path, box_format):
    corners = np.random.default_rng(0).uniform(-0.1, 1, (100, 2))
    boxes = np.hstack([corners, corners + 0.11]).clip(0, 1)
    expected = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
    lines = "".join(f"0 {a} {b} {c} {d}\n" for a, b, c, d in (boxes if box_format == "xyxy" else expected))
    with pytest.raises(UserError, match=f"`box_format:` of {box_format}"):
        one_image(tmp_path, lines)
    dataset = one_image(tmp_path, lines, f"{NAMES}box_format: {box_format}\n")
    np.testing.assert_allclose(dataset.objects.boxes, expected * (WIDTH, HEIGHT, WIDTH, HEIGHT), atol=0.01)


def test_large_objects_that_overhang_are_read(tmp_path):
    random, corners = np.random.default_rng(0), np.array([[-0.42, -0.33], [0.42, -0.33], [0.42, 0.33], [-0.42, 0.33]])
    turns = [[[np.cos(t), np.sin(t)], [-np.sin(t), np.cos(t)]] for t in random.uniform(-0.35, 0.35, 40)]
    oriented = (corners @ turns + random.uniform(0.45, 0.55, (40, 1, 2))).reshape(40, 8)
    for rows in (oriented, random.uniform([0.45, 0.45, 0.9, 0.9], [0.55, 0.55, 1.05, 1.05], (40, 4))):
        assert len(one_image(tmp_path, "".join(f"0 {' '.join(map(str, row))}\n" for row in rows)).objects) == 40


def test_small_oriented_boxes_are_polygons_unasked(tmp_path):
    assert one_image(tmp_path, "0 .5 .25 .75 .5 .5 .75 .25 .5").objects.boxes.tolist() == [[16, 12, 32, 24]]


@pytest.mark.parametrize("extra", ["0.87", "0.87 3", ".45 .45 2 .55 .55 2", ".45 .45 1"])
def test_values_that_can_be_no_polygon_are_left_out_with_a_line(tmp_path, capsys, extra):
    assert one_image(tmp_path, f"0 .5 .5 .25 .25 {extra}").objects.boxes.tolist() == [[24, 18, 16, 12]]
    assert "more than a box's four values" in capsys.readouterr().err


@pytest.mark.parametrize("extra", ["0.87 1", ".45 .45 .55 .55"])
def test_a_line_that_may_be_a_box_or_a_polygon_asks_which(tmp_path, capsys, extra):
    line = f"0 .5 .5 .25 .25 {extra}"
    for stated, advice in (("", "`task: segment`.*`task: detect`"), ("kpt_shape: [2, 3]\n", "correct `kpt_shape:`")):
        with pytest.raises(UserError, match=advice):
            one_image(tmp_path, line, NAMES + stated)
    assert one_image(tmp_path, line, NAMES + "task: detect").objects.boxes.tolist() == [[24, 18, 16, 12]]
    assert "those are left out" in capsys.readouterr().err
    assert one_image(tmp_path, line, NAMES + "task: segment").objects.boxes[0, :2].tolist() == [16, 12]


def test_a_missing_folder_is_not_replaced_by_a_local_one(coco, tmp_path):
    yaml = write_yolo(coco, tmp_path / "set")
    for entry in ("../holdout/images/val", "/mnt/gone/images/val"):
        write(yaml, f"train: images/train\nval: {entry}\n{NAMES}")
        with pytest.raises(UserError, match=f"{entry}`, which is not there"):
            load(yaml)
    write_yolo(coco, tmp_path / "holdout")
    write(yaml, f"train: images/train\nval: {tmp_path}/holdout/images/val\n{NAMES}")
    assert load(yaml)[1].images[0].path.parent == tmp_path / "holdout/images/val"


def test_a_copy_never_reads_the_originals_labels(coco, same_as_coco, tmp_path):
    write(write_yolo(coco, tmp_path / "v1"), f"path: {tmp_path}/v1\ntrain: images/train\nval: images/val\n{NAMES}")
    shutil.copytree(tmp_path / "v1", tmp_path / "v2")
    assert same_as_coco(load(tmp_path / "v1"))
    with pytest.raises(UserError, match=r"leads to .*v1/images/train, but .*v2/images/train lies beside it"):
        load(tmp_path / "v2")


def test_a_moved_path_may_end_in_a_subfolder(coco, same_as_coco, tmp_path):
    write_yolo(coco, tmp_path / "project/data", **ROBOFLOW).unlink()
    write(tmp_path / "project/data.yaml", f"path: /content/project/data\ntrain: train/images\nval: val/images\n{NAMES}")
    assert same_as_coco(load(tmp_path / "project"))


def test_darknets_lists_are_the_splits(coco, same_as_coco, tmp_path):
    write_yolo(coco, folder := tmp_path / "data", images="obj", labels="obj").unlink()
    train, val = (
        write(folder / f"{split}.txt", "".join(f"data/obj/{name}\n" for name in dataset.names))
        for split, dataset in zip(("train", "test"), load(coco), strict=True)
    )
    write(folder / "obj.names", "bolt\nécrou\n")
    assert same_as_coco(load(folder))
    text = "classes= 2\ntrain = data/train.txt \nvalid=data/test.txt\r\nnames = data/obj.names\neval = coco\n"
    for file in (write(folder / "obj.data", text), write(tmp_path / "cfg/bolts.data", text), folder):
        assert same_as_coco(load(file))
    assert find_split(DataSpec(folder), "val").annotations == folder / "obj.data"
    assert same_as_coco(load(None, train_annotations=train, val_annotations=val))


def test_each_split_may_have_a_yaml_of_its_own(coco, same_as_coco, tmp_path):
    write_yolo(coco, tmp_path / "set", **ROBOFLOW).unlink()
    for split, key in (("train", "Train"), ("val", "Validation")):
        write(tmp_path / "set" / split / "data.yaml", f"{key}: images\npath: .\n{NAMES}")
    assert same_as_coco(load(tmp_path / "set"))
    assert same_as_coco(load(tmp_path / "set", val_annotations=tmp_path / "set/val"))


def test_an_empty_folder_is_no_split(command, coco, tmp_path):
    write_yolo(coco, tmp_path / "set")
    for file in (tmp_path / "set").glob("*/val/*"):
        file.unlink()
    assert "ciou data split" in command("data", "check", tmp_path / "set")
    command("data", "split", tmp_path / "set", "-o", tmp_path / "new")


def test_missing_names_or_images_are_called_so(command, coco, tmp_path):
    write_yolo(coco, folder := tmp_path / "set").unlink()
    assert "class names" in command("data", "check", folder, refused=True)
    assert "classes.txt is empty" in command("data", "check", write(folder / "classes.txt", ""), refused=True)
    assert "no one list of class names" in command("data", "check", folder, refused=True)
    write(folder / "classes.txt", "\nbolt\nécrou\n")
    assert "classes.txt is blank" in command("data", "check", folder, refused=True)
    write(folder / "classes.txt", "bolt\nécrou\n")
    shutil.rmtree(folder / "images")
    with pytest.raises(UserError, match="leads to no image"):
        load(folder)


@pytest.mark.parametrize("text", ["", "\r\n", "\ufeff"])
def test_an_empty_yaml_is_called_so_unless_the_names_are_elsewhere(coco, same_as_coco, tmp_path, text):
    yaml = write(write_yolo(coco, tmp_path / "set"), text)
    for place in (yaml, yaml.parent):
        with pytest.raises(UserError, match=r"data.yaml is empty: give it `train:`"):
            load(place)
    write(tmp_path / "set/classes.txt", "bolt\nécrou\n")
    assert same_as_coco(load(tmp_path / "set"))
