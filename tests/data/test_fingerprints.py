import shutil

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.data.records import Source
from tests.data.samples import export, sample, save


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
