"""No image is read twice, and none where nothing has changed."""

import builtins
import hashlib
import io
import os
import pickle
import shutil
from collections import Counter

import pytest

from ciou_plugin.data.dataset import read_dataset
from ciou_plugin.data.fingerprints import fingerprint, fingerprint_matches
from ciou_plugin.errors import UserError
from tests.data.samples import export, load, sample
from tests.data.writers import write_voc, write_yolo


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path, cache):
    """BMP files, which are all of one length: the check for leaks cannot tell those apart without their bytes."""
    export(tmp_path / "set", sample(["a.bmp", "b.jpg", "c.png"]), "train.json")
    export(tmp_path / "set", sample(["d.bmp", "e.jpg"]), "val.json")
    return tmp_path / "set"


@pytest.fixture
def opened(monkeypatch):
    """How often each image has been opened for reading."""
    counts, real = Counter(), io.open

    def counting(file, mode="r", *arguments, **keywords):
        if str(file).endswith((".bmp", ".jpg", ".png")) and mode == "rb":
            counts[os.path.basename(file)] += 1  # noqa: PTH119
        return real(file, mode, *arguments, **keywords)

    monkeypatch.setattr(builtins, "open", counting)
    monkeypatch.setattr("pathlib.Path.open", counting)
    return counts


def as_a_comparison_does(folder):
    splits = load(folder)
    assert list(map(fingerprint, pickle.loads(pickle.dumps(splits)))) == list(map(fingerprint, splits))
    return list(map(fingerprint, splits))


@pytest.mark.parametrize("write", [None, write_yolo, write_voc])
def test_each_image_is_read_once_and_then_only_if_it_changed(folder, tmp_path, opened, write):
    if write:
        write(folder, folder := tmp_path / "other")
    opened.clear()
    first = as_a_comparison_does(folder)
    assert list(opened.values()) == [1] * 5
    opened.clear()
    assert as_a_comparison_does(folder) == first and not opened

    picture = next(folder.rglob("d.bmp"))
    before = picture.stat()
    with picture.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"\x01" if picture.read_bytes()[-1] != 1 else b"\x02")
    os.utime(picture, ns=(before.st_atime_ns, before.st_mtime_ns))
    opened.clear()
    train, val = as_a_comparison_does(folder)
    assert (train == first[0], val == first[1], opened) == (True, False, {"d.bmp": 1})


@pytest.mark.parametrize("fault", ["no folder", "damaged"])
def test_a_cache_that_fails_only_costs_a_reading(folder, cache, opened, fault):
    expected = as_a_comparison_does(folder)
    if fault == "damaged":
        for file in filter(os.path.isfile, cache.rglob("*")):
            os.truncate(file, 40)
    else:
        shutil.rmtree(cache)
        cache.touch()
    opened.clear()
    assert as_a_comparison_does(folder) == expected
    assert list(opened.values()) == [1] * 5


def test_a_known_image_that_is_cut_short_is_noticed(folder):
    load(folder)
    os.truncate(folder / "images/b.jpg", 300)
    with pytest.raises(UserError, match=r"b.jpg'\) cannot be read"):
        load(folder)


def test_a_fingerprint_of_the_first_version_is_recognised(tmp_path, cache):
    contents = sample(["a.ppm"])
    contents["annotations"][0]["attributes"] = {"rotation": 30}  # that release corrected neither of these
    contents["annotations"][1]["area"] = 64 * 48
    source = export(tmp_path / "set", contents)
    picture = b"P6 64 48 255 " + hashlib.sha256().digest() * (64 * 48 * 3 // 32)
    (tmp_path / "set/images/a.ppm").write_bytes(picture)
    stored = "97a0ce714375338251357bc492b39ed8b926ad1fb629fb32e049d2d90b80c0e2"  # by release 0.1.0
    dataset = read_dataset(source)
    assert fingerprint_matches(f"{stored} {fingerprint(dataset)}", dataset, dataset)
    assert not fingerprint_matches(stored, dataset, dataset)
    (tmp_path / "set/images/a.ppm").write_bytes(picture[:-1] + b"\0")
    assert not fingerprint_matches(stored, read_dataset(source))
