"""What a config file means, wherever it lies and however it is laid out."""

import os
import pickle
import shutil
import subprocess
import sys

import pytest

from ciou_plugin import load_config, recipe
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.discovery import host_name
from ciou_plugin.ops.options import RECIPE_NMS

MMDET, DETECTRON2 = pytest.mark.host("mmdet"), pytest.mark.host("detectron2")
RECIPES = [
    pytest.param("mmdet/small_ciou", marks=MMDET),
    pytest.param("mmdet/cascade_rcnn_giou", marks=MMDET),
    pytest.param("detectron2/small_ciou", marks=DETECTRON2),
    pytest.param("detectron2/fcos_ciou", marks=DETECTRON2),
]


def in_the_hosts_own_loader(name, path):
    if name.startswith("mmdet"):
        from mmengine import Config

        return str(Config.fromfile(path).model)
    from detectron2.config import LazyConfig, get_cfg

    from ciou_plugin.detectron2 import add_ciou_config

    if path.suffix == ".py":
        return str(LazyConfig.load(str(path)).model)
    add_ciou_config(cfg := get_cfg())
    cfg.merge_from_file(str(path))
    return str(cfg.MODEL)


@pytest.mark.parametrize("name", RECIPES)
def test_a_written_config_stands_alone(name, tmp_path, monkeypatch):
    """It is moved, and read where the package lies elsewhere and has another loss and NMS in its recipes."""
    config = load_config(name)
    written = config.with_options({config.keys["batch_size"]: 6}).save(tmp_path / f"mine{config.suffixes[0]}")
    assert str(recipes.FOLDER) not in written.read_text() and "../" not in written.read_text()
    moved = (tmp_path / "a" / "b").joinpath(written.name)
    moved.parent.mkdir(parents=True)
    written.rename(moved)
    monkeypatch.setattr(recipes, "FOLDER", later := shutil.copytree(recipes.FOLDER, tmp_path / "later"))
    for path in later.glob("*/*.*"):
        text = path.read_text().replace("excess", "overlap").replace("2.5", "1.5").replace("12.0", "7.0")
        text = text.replace("WEIGHT: 2.0", "WEIGHT: 7.0").replace("loss_weight=2.0", "loss_weight=7.0")
        path.write_text(text.replace('type = "ciou"', 'type = "diou"'))
    assert load_config(name).detector.final != config.detector.final
    assert load_config(name).detector.losses != config.detector.losses
    assert load_config(moved).detector == config.detector and config.detector.final.ours == RECIPE_NMS
    assert "excess" in in_the_hosts_own_loader(name, moved)


@DETECTRON2
@pytest.mark.parametrize("base", ["ciou::small_ciou", recipe("detectron2/small_ciou")], ids=["name", "path"])
@pytest.mark.parametrize("ending", ["", "# mine\n"])
def test_layout_and_comments_do_not_change_a_yaml_configs_meaning(base, ending, tmp_path):
    text = f"_BASE_: {base}\nMODEL:\n  CIOU:\n    NMS:\n      IOU_THRESHOLD: 0.65\n{ending}"
    (tmp_path / "mine.yaml").write_text(text)
    found = load_config(tmp_path / "mine.yaml").detector.final.ours
    assert found.keywords() == RECIPE_NMS.keywords() | {"iou_threshold": 0.65}


@MMDET
def test_a_base_that_is_edited_counts_from_the_next_loading_on(tmp_path):
    text = '_base_ = __import__("ciou_plugin").recipe("small_ciou")\nmodel = dict(test_cfg=dict(score_thr={}))\n'
    (tmp_path / "top.py").write_text('_base_ = "base.py"\n')
    configs = []
    for threshold in (0.1, 0.2):
        (tmp_path / "base.py").write_text(text.format(threshold))
        configs.append(load_config(tmp_path / "top.py"))
    assert [config.with_loss("diou").detector.score_threshold for config in configs] == [0.1, 0.2]


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("from mine.fcos import dataloader, lr_multiplier, model, optimizer, train", "detectron2"),
        ("from mine.fcos import *", "detectron2"),
        ("import mine\nmodel, dataloader, optimizer, lr_multiplier, train = mine.make()", "detectron2"),
        ("from mine import Head\nmodel = dict(bbox_head=dict(type=Head))\ntrain_dataloader = dict()", "mmdet"),
        ("from mmengine import read_base\nwith read_base():\n    from .base import *", "mmdet"),
    ],
)
def test_a_config_that_imports_only_the_users_package_goes_to_its_host(text, host, tmp_path):
    (tmp_path / "config.py").write_text(text)
    assert host_name(str(tmp_path / "config.py")) == host


@pytest.mark.parametrize("line", ["model = dict(", "return model", "model = dict(depth=50, depth=101)"])
def test_a_config_that_is_not_valid_python_is_refused_with_its_line(line, tmp_path):
    (tmp_path / "config.py").write_text(f"seed = 0\n{line}")
    with pytest.raises(UserError, match="not valid Python: fix line 2"):
        load_config(tmp_path / "config.py")


@DETECTRON2
def test_detectron2s_environment_module_may_import_our_classes(tmp_path):
    module = "from ciou_plugin.detectron2 import CIoURetinaNet\ndef setup_environment(): print(CIoURetinaNet.__name__)"
    (tmp_path / "mine.py").write_text(module)
    command = [sys.executable, "-m", "ciou_plugin", "adapt", "detectron2/small_ciou", "-o", "out.yaml"]
    variables = {**os.environ, "DETECTRON2_ENV_MODULE": "mine"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0 and "CIoURetinaNet" in done.stderr, done.stderr


@pytest.mark.parametrize(
    ("name", "key"),
    [
        pytest.param("mmdet/atss_ciou", "param_scheduler[0].end", marks=MMDET),
        pytest.param("detectron2/fcos_ciou", "dataloader.test.mapper.augmentations[0].max_size", marks=DETECTRON2),
    ],
)
def test_an_option_may_name_an_item_of_a_list_as_python_does(name, key):
    config, dotted = load_config(name, {key: 77}), key.replace("[0]", ".0")
    assert config.values()[dotted] == "77" and config.has_option(dotted)


@MMDET
def test_a_section_that_is_none_counts_as_left_out():
    assert load_config("mmdet/small_ciou", {"randomness": None}).summary.seed is None


@MMDET
def test_another_process_imports_the_users_code_before_it_reads_the_config(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/my_thresholds.py").write_text("SCORE = 0.3")
    (tmp_path / "mine.py").write_text(
        f"_base_ = {recipe('mmdet/small_ciou')!r}\n"
        "model = dict(test_cfg=dict(score_thr=__import__('my_thresholds').SCORE))"
    )
    config = load_config(tmp_path / "mine.py", imports=tmp_path / "code/my_thresholds.py")
    program = (
        "import pickle, sys; it = pickle.load(sys.stdin.buffer); print(it.detector.score_threshold, len(it.imports))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(config)).split() == [
        b"0.3",
        b"1",
    ]


@pytest.mark.parametrize("suffix", [".YAML", ".Yml", ".PY"])
def test_a_config_whose_ending_has_capitals_is_refused_for_that(suffix, tmp_path):
    (path := tmp_path / f"Mine{suffix}").write_text("_BASE_: ciou::small_ciou")
    with pytest.raises(UserError, match="in lower case"):
        load_config(path)


@pytest.mark.parametrize("name", RECIPES)
def test_no_config_is_written_under_an_ending_that_would_not_load(name, tmp_path):
    config = load_config(name)
    with pytest.raises(UserError, match="in lower case"):
        config.save(tmp_path / f"mine{config.suffixes[0].upper()}")
    assert not any(tmp_path.iterdir())


@DETECTRON2
def test_a_config_may_be_saved_from_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert load_config("detectron2/small_ciou").save("~/mine.yaml").samefile(tmp_path / "mine.yaml")
