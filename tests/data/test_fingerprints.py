import shutil

import pytest

from ciou_plugin.data.dataset import read_dataset, with_classes
from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.data.records import Source
from tests.data.samples import export, sample, save
from tests.data.writers import write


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


@pytest.mark.parametrize("databases", [("roboflow.com", "roboflow.com"), ("roboflow.com", ""), ("", "roboflow.com")])
def test_repeats_and_roboflows_corners_keep_the_fingerprint_of_the_second_release(tmp_path, databases):
    box = "<bndbox><xmin>5</xmin><ymin>5</ymin><xmax>24</xmax><ymax>14</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in ("bolt", "bolt", "nut"))
    for stem, database in zip("ab", databases, strict=True):
        source = f"<source><database>{database}</database></source>"
        write(tmp_path / f"{stem}.xml", f"<annotation>{source}{objects}</annotation>")
        write(tmp_path / f"{stem}.ppm", "P6 64 48 255 " + stem * (64 * 48 * 3))
    dataset = with_classes(read_dataset(Source(tmp_path)), ["nut", "bolt"])
    assert len(dataset.objects) == 4
    assert fingerprint(dataset) == "2:d301406884ed91077a3def0d979d33771ad16825941451179381bf78aba88c0d"
