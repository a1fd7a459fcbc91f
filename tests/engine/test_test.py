import json
import os
from collections import Counter
from pathlib import Path

import pytest
import torch

from ciou_plugin.engine.detector import announce


def run(command, small, checkpoint, folder, *flags, **keywords):
    config, _, _, *options = small.arguments()
    return command("test", config, checkpoint, "--work-dir", folder / "out", *flags, *options, **keywords)


def split(small, folder, change):
    """Flags for a changed copy of the validation file."""
    labels = json.loads((small.folder / "val.json").read_text())
    change(labels)
    (folder / "split.json").write_text(json.dumps(labels))
    return "--val-annotations", folder / "split.json", "--val-images", small.folder / "images"


@pytest.mark.parametrize("dropped", [(), ("annotations",), ("annotations", "categories")])
def test_a_split_with_no_labels_gets_its_results_file(dropped, small, trained, tmp_path, command):
    flags = split(small, tmp_path, lambda labels: [labels["annotations"].clear(), *map(labels.pop, dropped)])
    printed = run(command, small, trained.checkpoint, tmp_path, *flags, "--out", tmp_path / "submission.json")
    assert "Nothing was scored" in printed and not (tmp_path / "out" / "metrics.json").exists()
    assert (tmp_path / "submission.json").read_bytes() == (trained.work_dir / "results.json").read_bytes()


def test_a_class_that_is_spelt_otherwise_is_not_dropped_from_a_submission(small, trained, tmp_path, command):
    flags = split(
        small, tmp_path, lambda labels: [labels.pop("annotations"), labels["categories"][0].update(name="orb")]
    )
    assert "orb" in run(command, small, trained.checkpoint, tmp_path, *flags, refused=True)


def test_underscores_spaces_and_case_do_not_matter_in_a_checkpoints_classes(small, trained, tmp_path):
    stored = torch.load(trained.checkpoint, weights_only=False)
    names = [f"{name[0].upper()}_{name[1:]}" for name in trained.scores["bbox"].per_class]
    if small.host == "mmdet":
        stored["meta"] = {"CLASSES": names}  # as the older files of its zoo have them
    else:
        stored["ciou_plugin"]["classes"] = names
    torch.save(stored, tmp_path / "old.pth")
    assert small.test(tmp_path / "old.pth")["per_class"] == trained.metrics["per_class"]


def test_the_detectors_cap_follows_dense_data(small, trained, tmp_path, command, monkeypatch):
    def crowd(labels):
        labels["annotations"] += [
            {**labels["annotations"][0], "id": 1000 + n, "bbox": [n, 1, 5, 5]} for n in range(110)
        ]

    flags = split(small, tmp_path, crowd)
    monkeypatch.setattr("ciou_plugin.engine.detector.note", (notes := []).append)
    for more, cap in (((), 300), (("--max-dets", 100), 100)):
        printed = json.loads(run(command, small, trained.checkpoint, tmp_path, *flags, *more, "--json"))
        assert (
            printed["max_dets"] == json.loads(Path(printed["work_dir"], "metrics.json").read_text())["max_dets"] == cap
        )
        found = Counter(row["image_id"] for row in json.loads(Path(printed["work_dir"], "results.json").read_text()))
        assert cap - 200 < max(found.values()) <= cap
    assert any("300" in line for line in notes)


@pytest.mark.parametrize("flag", ["--work-dir", "--out", "--show-dir"])
def test_a_destination_is_checked_before_the_work(flag, small, tmp_path, command):
    (tmp_path / "file").touch()  # also the checkpoint, which would be refused if the work began
    sentence = run(command, small, tmp_path / "file", tmp_path, flag, tmp_path / "file" / "new.json", refused=True)
    assert "cannot be written" in sentence


def test_a_read_only_current_folder_is_found_before_the_work(small, tmp_path, command, monkeypatch):
    (tmp_path / "file").touch()
    tmp_path.chmod(0o555)
    monkeypatch.chdir(tmp_path if os.geteuid() else "/proc")  # in which not even root can make a file
    assert "cannot be written" in command("test", f"{small.host}/small_ciou", tmp_path / "file", refused=True)


def test_the_device_is_named(small, capfd):
    announce(config := small.config(), config.summary.device)
    assert ("Running on cuda" if torch.cuda.is_available() else "Running on the CPU") in capfd.readouterr().err
