"""The README and the manual: their examples run, and their links lead somewhere."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest

from ciou_plugin.data.shapes import generate
from tests.engine.videos import write_video
from tests.manual import PAGES, ROOT, examples

IMAGES_IN_A_SPLIT = 12


def write_slides(folder):
    """Generated tiles of 12 bits, two from each slide."""
    generate(folder, train=8, val=4)
    for split in ("train", "val"):
        contents = json.loads((folder / f"{split}.json").read_text())
        for number, image in enumerate(contents["images"]):
            grey = np.asarray(PIL.Image.open(folder / "images" / image["file_name"]).convert("L"))
            image["file_name"] = f"{split}{number // 2}_{number % 2}.png"
            PIL.Image.fromarray(grey.astype(np.uint16) << 4).save(folder / "images" / image["file_name"])
        (folder / f"{split}.json").write_text(json.dumps(contents))
    PIL.Image.fromarray(grey.astype(np.uint16) << 4).save(folder.parent / "frame.tif")


@pytest.fixture
def users_folder(data, tmp_path):
    """The files that the pages speak of, made from a few COCO images."""
    coco = json.loads((data / "coco/annotations/instances_val2017.json").read_text())
    (tmp_path / "my_data/images").mkdir(parents=True)
    for number, split in enumerate(("train", "val", "test")):
        images = coco["images"][number * IMAGES_IN_A_SPLIT :][:IMAGES_IN_A_SPLIT]
        for image in images:
            source, image["file_name"] = image["file_name"], f"{split}_{image['file_name']}"
            shutil.copy(data / "coco/val2017" / source, tmp_path / "my_data/images" / image["file_name"])
        ids = {image["id"] for image in images}
        objects = [each for each in coco["annotations"] if each["image_id"] in ids]
        (tmp_path / f"my_data/{split}.json").write_text(json.dumps(coco | {"images": images, "annotations": objects}))
    objects = json.loads((tmp_path / "my_data/val.json").read_text())["annotations"]
    found = [{key: each[key] for key in ("image_id", "category_id", "bbox")} | {"score": 0.9} for each in objects]
    (tmp_path / "old.json").write_text(json.dumps(found[::2]))
    (tmp_path / "new.json").write_text(json.dumps(found))
    write_slides(tmp_path / "slides")
    shutil.copytree(tmp_path / "my_data/images", tmp_path / "photos", ignore=shutil.ignore_patterns("t*"))
    photo = shutil.copy(min((tmp_path / "photos").iterdir()), tmp_path / "photo.jpg")
    write_video(tmp_path / "clip.mp4", [np.asarray(PIL.Image.open(photo).resize((320, 240)))] * 3)
    (tmp_path / "coco.pth").symlink_to(data / "yolox_nano/yolox_nano_coco.pth")
    (tmp_path / "my_config.py").write_text('_base_ = "mmdet::yolox/yolox_nano_8xb8-300e_coco.py"\n')
    return tmp_path


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.host("mmdet")
@pytest.mark.host("detectron2")
@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_a_pages_examples_run_as_they_are_typed(page, users_folder):
    command, variables = [sys.executable, "-m", "tests.manual", page], {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=users_folder, env=variables, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-1000:] + done.stderr[-3000:]


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], name
