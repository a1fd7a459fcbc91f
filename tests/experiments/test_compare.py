"""Comparisons that train, on each real host."""

import json
import shutil
import subprocess
import sys
import time

import pytest
from PIL import Image

from ciou_plugin.engine.nms_choice import with_our_nms
from ciou_plugin.errors import UserError
from ciou_plugin.experiments.compare import plan
from ciou_plugin.hosts.protocol import Job
from ciou_plugin.reporting import drawing
from tests.experiments.conftest import SHORT


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/**/*") if path.is_file()}


def results(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("runs/**/results.json")}


def differing(first, second):
    return set(first.splitlines()) ^ set(second.splitlines())


def test_the_arms_differ_in_the_loss_alone_or_in_the_nms_alone(compared):
    giou, giou_ours, ciou, ciou_ours = compared.comparison.arms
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


def test_finished_work_folders_are_paired_by_seed(compared, command, tmp_path):
    first, second = sorted(compared.folder.glob("runs/ciou-*"))
    sides = ["--baseline", compared.folder / "runs/giou-*", "--candidate", second, "--candidate", first]
    found = json.loads(command("compare", *sides, "--work-dir", tmp_path, "--json"))["differences"][0]
    assert found["bbox"] == json.loads((compared.folder / "report.json").read_text())["differences"][0]["bbox"]

    sides[1] = compared.folder / "runs/*-seed0-*"
    assert "same seed" in command("compare", *sides, "--work-dir", tmp_path, refused=True)


@pytest.mark.slow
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


def test_a_changed_config_names_other_folders(small):
    def folders(**changes):
        return {
            task.folder for task in plan.choose_tasks(plan.choose_models(small.job(**changes), plan.Design()), 2, {})
        }

    assert len(folders() | folders() | folders(lr=0.5)) == 8


@pytest.mark.slow
def test_each_loss_meets_giou_at_its_own_weight_and_ciou_meets_the_original(small):
    models = plan.choose_models(small.job(), plan.Design(also=("diou", "original"), weights=(5.0, 1.0)))
    arms, contrasts = plan.arms_and_contrasts(models, plan.choose_tasks(models, 1, {}))
    assert [(arms[each.candidate].model, arms[each.baseline].model) for each in contrasts if each.topic == "Loss"] == [
        *((f"{loss} ×{weight}", f"GIoU ×{weight}") for weight in (1, 5) for loss in ("CIoU", "DIoU")),
        *((f"CIoU ×{weight}", "Original loss") for weight in (1, 5)),
    ]
    assert len({arm.config for arm in arms}) == 14


def test_a_stock_config_gets_the_recipes_nms(small):
    stock = {"mmdet": "atss/atss_r50_fpn_1x_coco.py", "detectron2": "COCO-Detection/retinanet_R_50_FPN_1x.yaml"}
    assert with_our_nms(Job(f"{small.host}::{stock[small.host]}")).swap.nms == "ours"
    assert with_our_nms(small.job()).swap.nms is None


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_a_detector_with_no_nms_is_compared_on_its_loss_alone():
    models = plan.choose_models(Job("mmdet::detr/detr_r50_8xb2-150e_coco.py"), plan.Design())
    arms, contrasts = plan.arms_and_contrasts(models, plan.choose_tasks(models, 1, {}))
    assert ([arm.name for arm in arms], len(contrasts)) == (["GIoU", "CIoU"], 1)


@pytest.mark.slow
@pytest.mark.host("mmdet")
def test_a_detector_that_takes_no_iou_loss_is_refused():
    with pytest.raises(UserError, match="loss"):
        plan.choose_models(Job("mmdet::foveabox/fovea_r50_fpn_4xb4-1x_coco.py"), plan.Design())


@pytest.mark.slow
def test_runs_side_by_side_give_the_same_detections_as_one_after_another(small, compared, command, tmp_path):
    command("compare", *small.arguments(**SHORT), "--seeds", 2, "--work-dir", tmp_path, "--jobs", 2)
    assert results(tmp_path) == results(compared.folder)


@pytest.mark.slow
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
def test_a_run_that_diverges_stops_the_comparison_with_its_name(small, command, tmp_path):
    sentence = command("compare", *small.arguments(lr=1e30), "--work-dir", tmp_path, "--jobs", 1, refused=True)
    assert "GIoU, seed 0: Training stopped" in sentence


@pytest.mark.slow
def test_a_detector_with_masks_is_compared_on_both(small, command, tmp_path):
    options = [option for option in small.options(**SHORT) if "score_thr" not in option.lower()]
    recipe = [f"{small.host}/small_mask_ciou", "--data", small.folder, "--cfg-options", *options]
    found = json.loads(command("compare", *recipe, "--seeds", 1, "--work-dir", tmp_path, "--json"))
    assert all({"bbox", "segm"} < each.keys() for each in found["differences"])
    assert "Mask differences" in (tmp_path / "report.html").read_text()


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
    flags = ["--score-thr", 0, "--work-dir", tmp_path / "out", "--json", *options]
    first, namesake = json.loads(command("detect", config, checkpoint, image, tmp_path / "more", *flags))["images"]
    for side, arm in zip(("stock", "ours"), compared.comparison.arms[2:], strict=True):
        scored = json.loads((compared.folder / arm.runs[0].results).read_text())
        expected = [each["score"] for each in scored if each["image_id"] == compared.dataset.image_ids[0]]
        assert [each["score"] for each in first[side]] == pytest.approx(expected, abs=1e-4)
    assert first["stock"] != first["ours"]
    assert first["picture"] != namesake["picture"]
    assert Image.open(first["picture"]).width > 2 * drawing.SMALLEST_SIDE
