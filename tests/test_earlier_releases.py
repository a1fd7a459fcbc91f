"""What earlier releases stored opens today, and the examples of their manuals still run.

Each release is taken from the repository's history, and makes the files itself.
"""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from ciou_plugin.hosts.detector import Loss
from ciou_plugin.ops.options import NMSOptions
from tests.configs import changed

COMMITS = {"0.1.0": "5970d6c", "0.2.0": "30c7976"}
RULES = {  # of their recipes
    "0.1.0": NMSOptions(decay="distance", merge_threshold=0.8),
    "0.2.0": NMSOptions(criterion="iou", iou_threshold=0.6, decay="excess", merge_threshold=0.6, merge_power=2.5),
}
SHORT = {
    "mmdet": "train_cfg.max_iters=6 default_hooks.checkpoint.interval=3 default_hooks.checkpoint.max_keep_ckpts=2 "
    "model.test_cfg.score_thr=0.001 model.test_cfg.nms_pre=20",
    "detectron2": "SOLVER.MAX_ITER=6 SOLVER.CHECKPOINT_PERIOD=3 MODEL.RETINANET.SCORE_THRESH_TEST=0.001",
}
CHECKPOINTS = {"mmdet": ("iter_3.pth", "iter_6.pth"), "detectron2": ("model_0000002.pth", "model_final.pth")}
STORE = """
import sys
from detectron2.config import LazyConfig
import ciou_plugin
from ciou_plugin.cli import main

if __name__ == "__main__":
    assert "release" in ciou_plugin.__file__
    for line in sys.argv[1:]:
        try:
            main(line.split())
        except SystemExit as stop:
            assert not stop.code, (line, stop.code)
    LazyConfig.save(LazyConfig.load("lazy.py"), "lazy_dump.yaml")
"""
pytestmark = [pytest.mark.host("mmdet"), pytest.mark.host("detectron2")]


def training(host):
    return f"train {host}/small_ciou --data data --work-dir {host} --cfg-options {SHORT[host]}"


@pytest.fixture(scope="module", params=COMMITS)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def release(version, tmp_path_factory):
    done = subprocess.run(["git", "archive", COMMITS[version]], cwd=Path(__file__).parents[1], capture_output=True)
    if done.returncode:
        pytest.skip(f"needs a clone whose history holds {COMMITS[version]}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


@pytest.fixture(scope="module")
def stored(version, release, shapes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    (folder / "data").symlink_to(shapes)
    (folder / "store.py").write_text(STORE)
    commands = [
        *map(training, SHORT),
        "compare --baseline mmdet --candidate detectron2 --data data --work-dir comparison",
        f"tune-nms small_ciou mmdet/iter_6.pth --data data -o tuned.py --work-dir tune --cfg-options {SHORT['mmdet']}",
        "adapt detectron2::COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py -o lazy.py",
        "adapt detectron2::COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml --loss ciou-ungated -o ungated.yaml",
        "adapt ungated.yaml --loss giou -o baseline.yaml",
    ]
    if version != "0.1.0":
        commands.append("export tuned.py mmdet/iter_6.pth --data data -o model.onnx")
    variables = {**os.environ, "PYTHONPATH": str(release)}
    done = subprocess.run([sys.executable, "store.py", *commands], cwd=folder, env=variables, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-4000:]
    return folder


@pytest.fixture
def there(stored, monkeypatch):
    monkeypatch.chdir(stored)
    return stored


def read(path):
    return json.loads(Path(path).read_text())


def assert_holds(scores, stored, tolerance=1e-6):
    assert {name: scores[name] for name in stored} == pytest.approx(stored, abs=tolerance)


@pytest.mark.parametrize(("host", "config"), [("mmdet", "resolved_config.py"), ("detectron2", "config.yaml")])
def test_a_work_folders_config_and_checkpoint_give_its_stored_scores(there, version, host, config, command):
    checkpoint = f"{host}/{CHECKPOINTS[host][1]}"
    now = json.loads(command("test", f"{host}/{config}", checkpoint, "--data", "data", "--json"))
    assert_holds(now["bbox"], read(f"{host}/metrics.json")["bbox"])
    assert read(f"{now['work_dir']}/results.json")
    assert changed(f"{host}/{config}").detector.final.ours.without_cuts() == RULES[version]


def test_a_comparison_rebuilds_its_report(there, command):
    before, now = read("comparison/report.json"), json.loads(command("compare", "comparison", "--json"))
    for old, new in zip(before["arms"], now["arms"], strict=True):
        assert_holds(new["bbox"], old["bbox"])


def test_a_tuned_config_gives_the_ap_that_was_printed_for_it(there, command):
    now = json.loads(command("test", "tuned.py", "mmdet/iter_6.pth", "--data", "data", "--json"))
    tuning = read("tune/tuning.json")
    assert_holds(now["bbox"], tuning["bbox"])
    assert changed("tuned.py").checked().detector.final.ours == NMSOptions(**tuning["nms"])


@pytest.mark.parametrize("version", ["0.2.0"], indirect=True)
def test_an_exported_file_scores_as_its_config_did_and_detects(there, version, command):
    now = json.loads(command("test", "model.onnx", "--data", "data", "--json"))
    assert_holds(now["bbox"], read("tune/tuning.json")["bbox"], tolerance=1e-3)
    found = json.loads(command("detect", "model.onnx", "data/images", "--out", "found.json", "--json"))
    assert len(found["images"]) == 36 and read("found.json")


@pytest.mark.parametrize(("name", "loss"), [("lazy.py", "ciou"), ("lazy_dump.yaml", "ciou"), ("baseline.yaml", "giou")])
def test_detectron2s_written_and_dumped_configs_hold_what_they_did(there, version, name, loss):
    detector = changed(name).checked().detector
    head = Loss(loss, ours=loss == "ciou")
    assert [each.loss for each in detector.losses] == [head if version == "0.1.0" else Loss("smooth_l1", False), head]
    assert detector.final.ours == RULES[version]


@pytest.mark.parametrize("host", SHORT)
def test_an_interrupted_run_resumes_with_its_own_command(there, host, command, tmp_path, monkeypatch):
    subprocess.run(["cp", "-a", host, "data", tmp_path], check=True)
    monkeypatch.chdir(tmp_path)
    middle, last = (tmp_path / host / name for name in CHECKPOINTS[host])
    for path in (last, tmp_path / host / "metrics.json", tmp_path / host / "results.json"):
        path.unlink()
    (tmp_path / host / "last_checkpoint").write_text(str(middle))
    before = middle.read_bytes()
    command(*training(host).split(), "--resume")
    assert last.exists() and middle.read_bytes() == before  # a run from the start would have written it again
    assert read(f"{host}/history.json")["validations"][-1]["iteration"] == 6


def examples(release, page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", (release / page).read_text(encoding="utf-8"), re.DOTALL)


def test_the_manuals_python_examples_give_their_stated_values(release, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples(release, "docs/api.md")[:1] + (examples(release, "docs/nms.md") if version != "0.1.0" else []):
        exec(code, names)
    assert names["loss"].item() == pytest.approx(0.478091, abs=1e-6) and names["keep"].tolist() == [0, 2, 1]


def test_the_manuals_mmdetection_examples_run(release, tmp_path, monkeypatch):
    from ciou_plugin.mmdet import install, uninstall
    from ciou_plugin.mmdet.config.reading import read_file
    from tests.mmdet.shrunken import batch, build, losses, predict, shrink

    config, opting_in = examples(release, "docs/mmdetection.md")
    assert examples(release, "README.md") == [config]
    (tmp_path / "config.py").write_text(config)
    model = build(shrink(read_file(str(tmp_path / "config.py"))))
    assert model.parse_losses(losses(model, batch()))[0].isfinite() and len(predict(model, batch())[0])

    (tmp_path / "opting_in.py").write_text(opting_in)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert __import__("opting_in").batched_nms.write_back == "boxes"
    finally:
        uninstall()  # first, or it would import the module again
        del sys.modules["opting_in"]
        install()


def test_the_manuals_detectron2_examples_run(release, version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train_net, lazy = examples(release, "docs/detectron2.md")
    Path("ours.py").write_text(lazy)
    Path("ours.yaml").write_text(*examples(release, "docs/detectron2.md", "yaml"))
    names = {}
    exec(train_net, names)
    names["cfg"].freeze()
    for config in ("ours.py", "ours.yaml"):
        detector = changed(config).checked().detector
        assert (detector.final.ours, detector.losses[-1].loss) == (RULES[version], Loss("ciou", ours=True))
