"""Comparisons that train, on each real host."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
from PIL import Image

from ciou_plugin.files import write_stored
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.reporting import drawing
from tests.engine.conftest import Small
from tests.experiments.conftest import SHORT


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/**/*") if path.is_file()}


def results(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("runs/**/results.json")}


def differing(first, second):
    return set(first.splitlines()) ^ set(second.splitlines())


def test_the_arms_differ_in_the_loss_alone_or_in_the_nms_alone(compared):
    giou, giou_ours, ciou, ciou_ours = compared.comparison.setups
    assert [giou.name, ciou_ours.name] == ["GIoU, stock NMS", "CIoU, Cluster-NMS"]
    assert differing(giou.config, ciou.config)
    assert all("loss" in line.lower() and "weight" not in line.lower() for line in differing(giou.config, ciou.config))
    assert differing(giou.config, giou_ours.config) == differing(ciou.config, ciou_ours.config) != set()
    assert len(set(results(compared.folder).values())) == 8


def test_the_report_gives_each_runs_own_ap_and_every_section(compared):
    for arm in json.loads((compared.folder / "report.json").read_text())["arms"]:
        for run in arm["runs"]:
            stored = json.loads((compared.folder / run["results"]).with_name("metrics.json").read_text())
            assert run["bbox"] == pytest.approx(stored["bbox"], abs=1e-12)
    page = (compared.folder / "report.html").read_text()
    assert all(words in page for words in ("AP at each validation", "Config difference", "<dd>0, 1</dd>", "<dt>torch"))
    assert all(words in page for words in ("Training loss of all terms", "Step (ms)", "AP at each IoU"))
    steps = compared.setups[0].runs[0].steps
    assert [each["iteration"] for each in steps] == list(range(1, 13))
    assert all(each["loss"] > 0 < each["seconds"] for each in steps)


def test_only_missing_work_is_repeated_and_a_new_process_gives_the_same_detections(small, compared, command, tmp_path):
    folder = shutil.copytree(compared.folder, tmp_path / "copy")
    shutil.rmtree(next(folder.glob("runs/ciou-seed1-*")))  # it was the fourth run of its process
    half_scored = next(folder.glob("runs/giou-seed1-*/cluster-nms-*"))
    (half_scored / "metrics.json").unlink()
    kept = {path: at for path, at in stamps(folder).items() if half_scored.parent not in path.parents}
    arguments = ["compare", *small.arguments(**SHORT), "--seeds", 2, "--work-dir", folder, "--json"]
    first = command(*arguments)
    assert kept.items() < stamps(folder).items()
    assert results(folder) == results(compared.folder)

    kept = stamps(folder)
    assert command(*arguments) == first == command("compare", folder, "--json")
    assert stamps(folder) == kept
    assert not (folder / "earlier").exists()


def test_a_report_finds_images_again_that_were_named_from_inside_the_data(small, compared, command, tmp_path):
    folder = shutil.copytree(compared.folder, tmp_path / "copy")
    images = compared.dataset.images[0].path.parent.relative_to(small.folder)
    flags = ["--val-images", images, "--seeds", 2, "--work-dir", folder, "--json"]
    assert command("compare", *small.arguments(**SHORT), *flags) == command("compare", folder, "--json")


def test_finished_work_folders_are_paired_by_seed(compared, command, tmp_path):
    first, second = sorted(compared.folder.glob("runs/ciou-*"))
    sides = ["--baseline", compared.folder / "runs/giou-*", "--candidate", second, "--candidate", first]
    found = json.loads(command("compare", *sides, "--work-dir", tmp_path, "--json"))["differences"][0]
    assert found["bbox"] == json.loads((compared.folder / "report.json").read_text())["differences"][0]["bbox"]

    sides[1] = compared.folder / "runs/*-seed0-*"
    assert "same seed" in command("compare", *sides, "--work-dir", tmp_path, refused=True)

    sides[1:2] = [compared.folder / "runs/giou-seed0-*", "--baseline", second]
    assert "their configs differ" in command("compare", *sides, "--work-dir", tmp_path, refused=True)


def test_a_diverged_run_among_finished_ones_counts_as_ap_0(compared, command, tmp_path):
    runs = [shutil.copytree(run, tmp_path / run.name) for run in sorted(compared.folder.glob("runs/ciou-*"))]
    (runs[1] / "metrics.json").unlink()
    write_stored(runs[1] / "diverged.json", {"reason": "NaN"})
    sides = ["--baseline", compared.folder / "runs/giou-*", "--candidate", tmp_path / "ciou-*"]
    found = json.loads(command("compare", *sides, "--work-dir", tmp_path / "out", "--json"))
    assert [run["diverged"] for run in found["arms"][1]["runs"]] == [None, "NaN"]
    assert found["differences"][0]["bbox"]["metrics"]["AP"]["per_seed"][1] == pytest.approx(
        -found["arms"][0]["runs"][1]["bbox"]["AP"]
    )
    assert "Candidate diverged in 1 of 2 runs (seed 1)" in found["warnings"][0]


def test_a_finished_run_with_no_partner_is_left_out_and_named(compared, command, tmp_path):
    for seed, run in zip((7, 1), sorted(compared.folder.glob("runs/ciou-*")), strict=True):
        record = shutil.copytree(run, tmp_path / f"run{seed}") / "run.json"
        record.write_text(json.dumps(json.loads(record.read_text()) | {"seed": seed}))
    sides = ["--baseline", f"GIoU={compared.folder}/runs/giou-*", "--candidate", f"CIoU={tmp_path}/run*"]
    found = json.loads(command("compare", *sides, "--work-dir", tmp_path / "out", "--json"))
    assert [[run["seed"] for run in arm["runs"]] for arm in found["arms"]] == [[1], [1]]
    assert [(each[:4], each[-7:]) for each in found["warnings"]] == [("GIoU", "seed 0."), ("CIoU", "seed 7.")]


@pytest.mark.slow
@pytest.mark.guard
def test_changed_data_get_new_runs_and_the_old_ones_stay(small, compared, command, tmp_path):
    folder, data = shutil.copytree(compared.folder, tmp_path / "copy"), shutil.copytree(small.folder, tmp_path / "data")
    contents = json.loads((data / "train.json").read_text())
    del contents["annotations"][0]
    (data / "train.json").write_text(json.dumps(contents))
    kept = stamps(folder)
    command("compare", *small.arguments(**SHORT), "--data", data, "--seeds", 1, "--work-dir", folder, "-j", 1)
    assert kept.items() < stamps(folder).items()
    assert len(results(folder)) == 12
    assert (folder / "earlier/report/report.html").read_bytes() == (compared.folder / "report.html").read_bytes()


@pytest.mark.slow
def test_runs_side_by_side_give_the_same_detections_as_one_after_another(small, compared, command, tmp_path):
    command("compare", *small.arguments(**SHORT), "--seeds", 2, "--work-dir", tmp_path, "--jobs", 2)
    assert results(tmp_path) == results(compared.folder)


@pytest.mark.slow
@pytest.mark.guard
def test_a_killed_comparison_takes_its_workers_along_and_goes_on_later(small, ciou, tmp_path):
    arguments = ["compare", *small.arguments(**SHORT), "--seeds", 2, "--work-dir", tmp_path, "--jobs", 1]
    process = subprocess.Popen([sys.executable, "-m", "ciou_plugin", *map(str, arguments)], stderr=subprocess.PIPE)
    while not any(tmp_path.glob("runs/ciou-seed0-*/*.pth")):
        assert process.poll() is None
        time.sleep(0.05)
    process.kill()
    process.communicate(timeout=30)  # ends when the worker, too, has let go of the pipe
    kept = stamps(tmp_path)
    assert len(results(tmp_path)) < 8
    ciou(*arguments)
    assert len(results(tmp_path)) == 8
    assert {path: at for path, at in kept.items() if "giou-seed0" in str(path)}.items() < stamps(tmp_path).items()


@pytest.mark.slow
def test_where_every_run_diverges_the_first_is_named(small, command, tmp_path):
    flags = ["--seeds", 1, "--work-dir", tmp_path, "--jobs", 1]
    assert "GIoU, seed 0: Training stopped" in command("compare", *small.arguments(lr=1e30), *flags, refused=True)


OWN_LOSS = """
import torch
from mmdet.models.losses import GIoULoss
from mmdet.registry import MODELS
import own_scale

@MODELS.register_module()
class OwnLoss(GIoULoss):
    def forward(self, *arguments, **keywords):
        return super().forward(*arguments, **keywords) * own_scale.scale(torch.initial_seed())
"""


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.host("mmdet")
def test_a_seed_that_diverges_counts_against_its_row_and_fixing_the_loss_trains_it_again(ciou, shapes, tmp_path):
    (tmp_path / "own_loss.py").write_text(OWN_LOSS)
    (tmp_path / "own_scale.py").write_text("def scale(seed):\n    return float('nan') if seed == 1 else 1.0\n")
    imports = "custom_imports = dict(imports=['ciou_plugin.mmdet', 'own_loss'])"
    (tmp_path / "own.py").write_text(f"_base_ = {resolve('mmdet/small_ciou')!r}\n{imports}\n")
    options = Small("mmdet", shapes).arguments(**SHORT)[1:]

    def compare():
        arguments = ["compare", tmp_path / "own.py", *options, "--also", "OwnLoss", "--seeds", 2, "-j", 1, "--json"]
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
        return json.loads(ciou(*arguments, "--work-dir", tmp_path / "out", env=environment).stdout)

    first = compare()
    assert [arm["diverged"] for arm in first["arms"]] == [0, 0, 0, 0, 1, 1]
    assert first["arms"][4]["bbox"]["AP"] == first["arms"][4]["runs"][0]["bbox"]["AP"] / 2
    assert "OwnLoss diverged in 1 of 2 runs (seed 1)" in (tmp_path / "out/report.html").read_text()
    kept = stamps(tmp_path / "out")
    assert compare() == first
    assert stamps(tmp_path / "out") == kept

    (tmp_path / "own_scale.py").write_text("def scale(seed):\n    return 2.0\n")
    assert not any(arm["diverged"] for arm in compare()["arms"])
    new = {path for path, _ in stamps(tmp_path / "out").items() - kept.items()}
    assert len({path.relative_to(tmp_path / "out/runs").parts[0] for path in new}) == 6  # every row imports it


@pytest.mark.slow
@pytest.mark.guard
@pytest.mark.host("mmdet")
@pytest.mark.host("detectron2")
def test_configs_of_both_hosts_are_rows_named_after_their_files(command, shapes, tmp_path):
    (tmp_path / "fcos.py").write_text(f"_base_ = {resolve('mmdet/small_ciou')!r}\n")
    configs = [tmp_path / "fcos.py", "detectron2/small_ciou", "mmdet/small_ciou"]
    flags = ["--data", shapes, "--epochs", 2, "--seeds", 1, "-j", 1, "--work-dir", tmp_path / "out", "--json"]
    found = json.loads(command("compare", *configs, *flags))
    assert [(each["candidate"], each["baseline"]) for each in found["differences"]] == [
        ("detectron2/small_ciou", "fcos"),
        ("mmdet/small_ciou", "fcos"),
    ]
    assert found["differences"][1]["bbox"]["metrics"]["AP"]["mean"] == 0


@pytest.mark.slow
@pytest.mark.guard
def test_a_detector_with_masks_is_compared_on_both(small, command, tmp_path):
    options = [option for option in small.options(**SHORT) if "score_thr" not in option.lower()]
    recipe = [f"{small.host}/small_mask_ciou", "--data", small.folder, "--cfg-options", *options]
    found = json.loads(command("compare", *recipe, "--seeds", 1, "--work-dir", tmp_path, "--json"))
    assert all({"bbox", "segm"} < each.keys() for each in found["differences"])
    assert "Mask differences in AP" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_every_detector_of_the_demo_passes_ap_50(ciou, tmp_path):
    found = json.loads(ciou("demo", "--work-dir", tmp_path, "--json").stdout)
    scores = [run["bbox"]["AP"] for arm in found["arms"] for run in arm["runs"]]
    assert len(scores) == 12
    assert min(scores) > 0.5


def test_each_side_shows_what_the_comparison_scored_with_that_nms(small, compared, checkpoint, command, tmp_path):
    image = compared.dataset.images[0].path
    (tmp_path / "more").mkdir()
    shutil.copy(image, tmp_path / "more")
    config, _, _, *options = small.arguments()
    flags = ["--score-thr", 0.001, "--work-dir", tmp_path / "out", "--json", *options]
    first, namesake = json.loads(command("detect", config, checkpoint, image, tmp_path / "more", *flags))["images"]
    for side, arm in zip(("stock", "ours"), compared.comparison.setups[2:], strict=True):
        scored = json.loads((compared.folder / arm.runs[0].results).read_text())
        expected = [each["score"] for each in scored if each["image_id"] == compared.dataset.image_ids[0]]
        assert [each["score"] for each in first[side]] == pytest.approx(expected, abs=1e-4)
    assert first["stock"] != first["ours"]
    assert first["picture"] != namesake["picture"]
    assert Image.open(first["picture"]).width > 2 * drawing.SMALLEST_SIDE
