import json
import shutil
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from ciou_plugin import evaluate
from ciou_plugin.engine import workdir
from ciou_plugin.errors import Diverged, UserError
from ciou_plugin.hosts.checkpoints import find_last
from tests.configs import read_history

TRAINED = {"steps": 40, "save_every": 20, "validate_every": 20}


def weights(checkpoint):
    stored = torch.load(checkpoint, weights_only=False)
    return torch.cat(
        [torch.as_tensor(each).flatten() for each in stored.get("state_dict", stored.get("model")).values()]
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def edited(shapes, folder, change):
    shutil.copytree(shapes, folder)
    labels = json.loads((folder / "val.json").read_text())
    change(labels)
    (folder / "val.json").write_text(json.dumps(labels))
    return folder


def test_training_saves_metrics_results_and_history(trained):
    metrics = json.loads((trained.work_dir / "metrics.json").read_text())
    assert metrics["bbox"] == trained.scores["bbox"].summary
    assert len(metrics["bbox"]) == 12 and metrics["bbox"]["AR100"] > 0
    assert len(json.loads((trained.work_dir / "results.json").read_text())) == len(trained.results)
    assert [entry["iteration"] for entry in read_history(trained.work_dir)] == [20, 40]


def test_testing_the_checkpoint_repeats_the_training_score_in_a_folder_of_its_own(small, trained, tmp_path):
    folder = shutil.copytree(trained.work_dir, tmp_path / "run")
    before = contents(folder)
    tested = small.test(trained.checkpoint, work_dir=folder)
    assert tested["bbox"] == pytest.approx(trained.scores["bbox"].summary, abs=1e-9)
    assert tested["work_dir"] == str(folder / "test")
    assert before.items() <= contents(folder).items()


def test_the_seed_alone_fixes_the_weights(small, tmp_path):
    first, other, again = (small.train(tmp_path / str(n), seed=seed) for n, seed in enumerate((3, 4, 3)))
    assert torch.equal(weights(first.checkpoint), weights(again.checkpoint))
    assert not torch.equal(weights(first.checkpoint), weights(other.checkpoint))


def test_classes_are_matched_by_name_and_results_keep_the_users_ids(small, trained, tmp_path):
    def renumber(labels):
        for category in labels["categories"]:
            category["id"] = 100 - category["id"]
        for image in labels["images"]:
            image["id"] = f"picture {image['id']}"
        for each in labels["annotations"]:
            each.update(category_id=100 - each["category_id"], image_id=f"picture {each['image_id']}")

    tested = small.test(trained.checkpoint, edited(small.folder, tmp_path / "data", renumber), tmp_path / "out")
    for name, values in trained.metrics["per_class"]["bbox"].items():
        assert tested["per_class"]["bbox"][name] == pytest.approx(values, abs=1e-9)
    saved = json.loads((tmp_path / "out" / "results.json").read_text())
    assert saved[0]["image_id"] == "picture 1" and {each["category_id"] for each in saved} <= {97, 98, 99}


def test_a_checkpoint_with_other_classes_is_refused(small, trained, tmp_path):
    folder = edited(small.folder, tmp_path / "data", lambda labels: labels["categories"][0].update(name="otter"))
    with pytest.raises(UserError, match=r"other classes.*otter"):
        small.test(trained.checkpoint, folder)


def test_half_a_checkpoint_is_refused(small, trained, tmp_path):
    (tmp_path / "half.pth").write_bytes(trained.checkpoint.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"half\.pth"):
        small.test(tmp_path / "half.pth")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({}, "another run's results"),
        ({"resume": True, "seed": 1}, "seed=0"),
        ({"resume": True, "lr": 0.5}, "another config"),
    ],
)
def test_another_run_never_writes_into_a_used_folder(small, trained, changes, message):
    before = contents(trained.work_dir)
    with pytest.raises(UserError, match=message):
        small.train(trained.work_dir, **TRAINED, **changes)
    assert contents(trained.work_dir) == before


def test_a_folder_in_which_a_run_is_training_is_refused(small, tmp_path, monkeypatch):
    monkeypatch.setattr(workdir, "LOCK_SECONDS", 0)
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="Another run is training"):
        small.train(tmp_path)


def test_default_folders_are_numbered_and_resume_finds_its_own(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, second = small.train(None, seed=1), small.train(None, seed=2)
    assert (first.work_dir, second.work_dir) == (Path("work_dirs/small_ciou"), Path("work_dirs/small_ciou_2"))
    before = second.checkpoint.read_bytes()
    assert small.train(None, seed=2, resume=True).work_dir == second.work_dir
    assert second.checkpoint.read_bytes() == before


def test_resume_starts_afresh_beside_a_folder_that_only_a_test_wrote(small, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small.test(trained.checkpoint, work_dir="work_dirs/small_ciou")
    assert small.train(None, resume=True, steps=1).work_dir == Path("work_dirs/small_ciou_2")


def test_a_test_is_saved_inside_the_configs_own_folder(small, trained, tmp_path):
    config = small.config().with_options({"work_dir" if small.host == "mmdet" else "OUTPUT_DIR": tmp_path})
    assert (
        evaluate(config, small.folder, checkpoint=trained.checkpoint, work_dir=True)["work_dir"] == f"{tmp_path}/test"
    )


def test_a_run_goes_on_from_another_runs_checkpoint_and_leaves_that_run_alone(small, trained, tmp_path):
    before = contents(trained.work_dir)
    longer = small.train(tmp_path, resume=trained.checkpoint, steps=44, validate_every=2)
    assert [entry["iteration"] for entry in read_history(tmp_path)] == [42, 44]
    assert longer.checkpoint.parent == tmp_path and contents(trained.work_dir) == before


def test_a_moved_folder_resumes_from_its_own_checkpoint(trained, tmp_path):
    assert find_last(shutil.copytree(trained.work_dir, tmp_path / "moved")).parent == tmp_path / "moved"


def test_a_non_finite_loss_stops_training_with_its_iteration_and_cause(small, tmp_path):
    with pytest.raises(Diverged, match=r"iteration \d+.*learning rate"):
        small.train(tmp_path, lr=1e30, steps=30, save_every=1000)
    assert not list(tmp_path.glob("*.pth"))


def test_a_record_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text('{"format": 2}')
    with pytest.raises(UserError, match="newer ciou-plugin"):
        workdir.read_record(tmp_path)
