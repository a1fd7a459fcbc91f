import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from tests.data.samples import HEIGHT, WIDTH, described, load, paint
from tests.data.writers import write, write_voc

BOX = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>24</xmax><ymax>14.0</ymax></bndbox>"


@pytest.mark.parametrize(
    ("inside", "layout"),
    [
        ("", {}),
        ("VOCdevkit/VOC2007", {}),
        ("", {"images": "images"}),
        ("", {"images": "{split}", "annotations": "{split}"}),
        ("", {"images": "{split}/images", "annotations": "{split}/xml"}),
        ("", {"images": "images/{split}", "annotations": "annotations/{split}"}),
        ("", {"images": "{split}_images", "annotations": "{split}_annotations"}),
        ("", {"images": "{split}/IMAGES", "annotations": "{split}/ANNOTATIONS"}),
        ("", {"images": "{split}/images/bolt", "annotations": "{split}/annotations"}),
        ("", {"images": "{split}/photos", "annotations": "{split}/xml"}),
    ],
)
def test_each_layout_gives_the_same_data(coco, same_as_coco, tmp_path, capsys, inside, layout):
    write_voc(coco, tmp_path / "set" / inside, **layout)
    assert same_as_coco(load(tmp_path / "set"))
    assert not capsys.readouterr().err


def test_trainval_trains_only_where_there_is_no_validation_list(coco, same_as_coco, tmp_path):
    lists = write_voc(coco, tmp_path / "set") / "ImageSets/Main"
    write(lists / "trainval.txt", "a\n007\n")
    write(lists / "bolt_val.txt", "a -1\n")
    assert same_as_coco(load(tmp_path / "set"))
    write(lists / "trainval.txt", "a  1\r\nb b.png\r\n\r\nJPEGImages/c.v2.jpg")
    (lists / "val.txt").rename(lists / "test.txt")
    (lists / "train.txt").unlink()
    assert same_as_coco(load(tmp_path / "set"))


def test_a_listed_name_needs_its_file_unless_the_split_has_no_labels(coco, tmp_path):
    folder = write_voc(coco, tmp_path / "set")
    (folder / "Annotations/007.xml").unlink()
    with pytest.raises(UserError, match=r"007.xml is not in .*Annotations"):
        load(folder)
    (folder / "Annotations/é.xml").unlink()
    dataset = read_dataset(Source(folder / "ImageSets/Main/val.txt"), unlabelled=True)
    assert (dataset.names, len(dataset.objects)) == (["007.jpg", "é.jpg"], 0)


def one_image(folder, objects, head="", picture="a.jpg"):
    paint(folder / picture)
    write(folder / "a.xml", f"<annotation>{head}{''.join(f'<object>{each}</object>' for each in objects)}</annotation>")
    return read_dataset(Source(folder))


@pytest.mark.parametrize(
    ("database", "box"),
    [("Unknown", [5, 5, 19, 9]), ("The VOC2007 Database", [4, 4, 20, 10]), ("roboflow.com", [4, 4, 19, 9])],
)
def test_only_the_challenge_and_roboflow_count_from_1(tmp_path, database, box):
    dataset = one_image(tmp_path, [f"<name>bolt</name>{BOX}"], f"<source><database>{database}</database></source>")
    assert dataset.objects.boxes.tolist() == [box]


def test_a_difficult_object_is_a_crowd_and_a_part_is_no_object(tmp_path):
    part = f"<part><name>head</name>{BOX.replace('24', '9')}</part>"
    objects = [
        f"{part}<name> b </name><difficult>Unspecified</difficult>{BOX}",
        f"<name>a</name><difficult>1</difficult>{BOX}",
    ]
    assert described(one_image(tmp_path, objects)) == [
        (0, "a", [5, 5, 19, 9], 171, True),
        (0, "b", [5, 5, 19, 9], 171, False),
    ]


def test_a_rotated_box_from_cvat_is_enclosed(tmp_path):
    rotation = "<attributes><attribute><name>rotation</name><value>90.0</value></attribute></attributes>"
    assert one_image(tmp_path, [f"<name>a</name>{BOX}{rotation}"]).objects.boxes.tolist() == [[10, 0, 9, 19]]


@pytest.mark.parametrize(
    ("stated", "picture"),
    [("gone.jpg", "a.PNG"), ("a.jpg", "a.png"), ("C:\\set\\b.jpg", "b.jpg"), ("b.jpg", "b.jpg"), ("b", "b.jpg")],
)
def test_the_image_is_named_like_the_file_or_else_as_the_file_says(tmp_path, stated, picture):
    paint(tmp_path / "old.jpg")
    head = f"<filename>{stated}</filename><size><width>0</width><height/></size>"
    assert one_image(tmp_path, [f"<name>a</name>{BOX}"], head, picture).images[0][:3] == (
        tmp_path / picture,
        WIDTH,
        HEIGHT,
    )


def test_a_file_of_class_names_gives_the_order(tmp_path):
    write(tmp_path / "classes.txt", "washer\nnut\nbolt\n")
    dataset = one_image(tmp_path, [f"<name>{name}</name>{BOX}" for name in ("bolt", "washer")])
    assert (dataset.classes, dataset.category_ids) == (("washer", "nut", "bolt"), (1, 2, 3))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BOX, "object 1 of .*a.xml has no <name>"),
        ("<name>a</name><robndbox/>", "object 1 of .*a.xml has no <bndbox>"),
        ("<name>a</name>" + BOX.replace("24", "2"), r"xmax and ymax \['5', '5', '2', '14.0'\]"),
        ("<name>a</name>" + BOX.replace("14.0", "14,5"), "'14,5'"),
        ("<name>R&D</name>" + BOX, r"a.xml is not valid XML \(.*line 1"),
    ],
)
def test_a_faulty_file_is_named(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        one_image(tmp_path, [text])


def xml(path, stated):
    return write(path, f"<annotation><filename>{stated}</filename><object><name>a</name>{BOX}</object></annotation>")


@pytest.mark.parametrize("photos", ["xml", "JPEGImages"])
def test_a_mask_is_never_taken_for_its_photo(tmp_path, photos):
    for stem in "ab":
        xml(tmp_path / f"xml/{stem}.xml", f"{stem}.jpg")
        paint(tmp_path / f"xml/{stem}.png")
        paint(tmp_path / photos / f"{stem}.jpg")
    assert read_dataset(Source(tmp_path / "xml")).files == [f"{tmp_path}/{photos}/{stem}.jpg" for stem in "ab"]
    (tmp_path / photos / "b.jpg").unlink()
    with pytest.raises(UserError, match=r"'b.jpg'\) is not in"):
        read_dataset(Source(tmp_path / "xml"))


@pytest.mark.parametrize(("stated", "other"), [("", "a.png"), ("b.jpg", "b.jpg")])
def test_a_picture_that_is_in_doubt_stops(tmp_path, stated, other):
    xml(tmp_path / "a.xml", stated)
    for name in ("a.jpg", other):
        paint(tmp_path / name)
    with pytest.raises(UserError, match=r"a.xml may be about .*<filename>"):
        read_dataset(Source(tmp_path))


def test_a_copied_file_is_about_its_own_picture_with_a_line(tmp_path, capsys):
    for stem in ("a", "a_flipped"):
        xml(tmp_path / f"{stem}.xml", "a.jpg")
        paint(tmp_path / f"{stem}.jpg")
    assert read_dataset(Source(tmp_path)).names == ["a.jpg", "a_flipped.jpg"]
    assert "a_flipped.xml names 'a.jpg'" in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["GB2312", "utf8", "UTF-16"])
def test_a_file_is_read_in_the_encoding_that_it_declares(tmp_path, encoding):
    paint(tmp_path / "a.jpg")
    text = f"<annotation><object><name>螺栓</name>{BOX}</object></annotation>"
    (tmp_path / "a.xml").write_text(f"<?xml version='1.0' encoding='{encoding}'?>{text}", encoding)
    assert read_dataset(Source(tmp_path)).classes == ("螺栓",)
    (tmp_path / "a.xml").write_text(text, "GB2312")
    with pytest.raises(UserError, match="the encoding that it declares"):
        read_dataset(Source(tmp_path))


@pytest.mark.parametrize("text", ["", "\r\n", "\ufeff"])
def test_an_empty_file_is_called_so(tmp_path, text):
    write(tmp_path / "b.xml", text)
    with pytest.raises(UserError, match=r"b.xml is empty"):
        one_image(tmp_path, [f"<name>a</name>{BOX}"])
