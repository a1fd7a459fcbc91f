import errno
import platform
import re
import subprocess
import sys

import pytest

from ciou_plugin.cli import main
from ciou_plugin.cli.failures import explain
from ciou_plugin.errors import UserError
from ciou_plugin.hosts import recipes
from ciou_plugin.hosts.discovery import host_name, resolve
from ciou_plugin.hosts.recipes import installed

MMDET = pytest.mark.host("mmdet")


def refusal(*arguments):
    with pytest.raises(SystemExit) as stop:
        main([str(argument) for argument in arguments])
    assert "\n" not in stop.value.code
    return stop.value.code


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train smal_ciou", "did you mean small_ciou"),
        ("train nowhere/mine.py", "neither a file nor a shipped recipe"),
        pytest.param("test small_ciou gone.pth", "gone.pth is not a file", marks=MMDET),
        pytest.param("train small_ciou --work-dir broken.py", "is a file", marks=MMDET),
        ("test weights.pth small_ciou", "not a config"),
        ("train broken.py", "line 1"),
        pytest.param("train small_ciou --cfg-options lr", "KEY=VALUE", marks=MMDET),
        pytest.param("train small_ciou --nms-only --loss giou", "--nms-only leaves the loss alone", marks=MMDET),
        pytest.param("train small_ciou --loss-weight -1", "above 0", marks=MMDET),
        ("train small_ciou --launcher slurm", "started alone"),
        pytest.param("train small_ciou --weights gone.pth", "gone.pth is not a file", marks=MMDET),
        ("train small_ciou --device gpu", "cpu, cuda"),
        ("test small_ciou", "No checkpoint follows"),
        ("test model.onnx weights.pth", "A checkpoint has no effect"),
        ("detect model.onnx a.jpg --stock-nms", "--stock-nms has no effect"),
        ("detect small_ciou a.jpg", "No image follows"),
        ("detect small_ciou weights.pth a.jpg --out found.txt", ".json"),
        pytest.param(
            "train detectron2/small_ciou --auto-scale-lr", "MMDetection's", marks=pytest.mark.host("detectron2")
        ),
        ("test small_ciou weights.pth --adapt --stock-nms", "drop one"),
        ("test small_ciou weights.pth --out results.txt", ".json"),
        ("test small_ciou weights.pth --show-dir .", "new or empty folder with --show-dir"),
        pytest.param("adapt small_ciou -o broken.py", "--force", marks=MMDET),
        pytest.param("train small_ciou", "pass --data", marks=MMDET),
        pytest.param("train small_ciou --data nowhere", "nowhere", marks=MMDET),
        pytest.param("train mmdet::atss/atss_r50_fpn_1x.py", "atss_r50_fpn_1x_coco.py", marks=MMDET),
        pytest.param("train small_ciou --cfg-options seed=1 x=2", "no effect", marks=MMDET),
        pytest.param("train yolox_nano_ciou --cfg-options max_epochs=1", "train_cfg.max_epochs", marks=MMDET),
        pytest.param("train small_ciou --cfg-options model.test_cfg.score_thrs=1", "mean score_thr", marks=MMDET),
        pytest.param("train small_ciou --cfg-options val_evaluator.metric=segm", "no effect", marks=MMDET),
        pytest.param("train small_ciou --cfg-options val_dataloader.dataset.indices=9", "every image", marks=MMDET),
        pytest.param("train faster_rcnn_ciou --cfg-options model.test_cfg.score_thr=0", "rcnn.score_thr", marks=MMDET),
        pytest.param("train small_ciou --cfg-options model.test_cfg.rcnn.nms_pre=9", "test_cfg.nms_pre?", marks=MMDET),
        pytest.param(
            "train small_ciou --loss iou --cfg-options model.bbox_head.loss_bbox.power=2", "replaces it", marks=MMDET
        ),
        pytest.param(
            "adapt small_ciou -o a.py --reset-nms --cfg-options model.test_cfg.nms.sigma=1", "replaces it", marks=MMDET
        ),
        pytest.param(
            "adapt detectron2/small_ciou -o a.yaml --reset-nms --cfg-options MODEL.CIOU.NMS.SIGMA=1",
            "replaces it",
            marks=pytest.mark.host("detectron2"),
        ),
        pytest.param(
            "train detectron2/small_ciou --loss iou --cfg-options MODEL.CIOU.ASPECT_GATE=0.3",
            "replaces it",
            marks=pytest.mark.host("detectron2"),
        ),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "weights.pth").touch()
    (tmp_path / "broken.py").write_text("model = dict(")
    assert words in refusal(*arguments.split())
    assert sorted(path.name for path in tmp_path.iterdir()) == ["broken.py", "weights.pth"]


@MMDET
def test_a_custom_import_that_is_not_on_the_path_is_named_with_its_fix(tmp_path):
    (tmp_path / "mine.py").write_text("custom_imports = dict(imports=['my_heads'])")
    assert "PYTHONPATH" in refusal("train", tmp_path / "mine.py")


def test_gpus_is_refused_where_a_launcher_started_another_number_of_processes(monkeypatch):
    for name, value in {"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}.items():
        monkeypatch.setenv(name, value)
    assert "drop --gpus" in refusal("train", "small_ciou", "--gpus", 8)


@pytest.mark.parametrize("flags", [("--gpus", 2), ("--device", "cuda")])
def test_gpus_are_not_replaced_by_the_cpu_in_silence(flags):
    import torch

    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    assert re.search("without CUDA|no GPU", refusal("train", "small_ciou", *flags))


@pytest.mark.parametrize("host", recipes.HOSTS)
def test_a_missing_host_is_named_with_the_way_to_install_it(host):
    if installed(host):
        pytest.skip(f"{host} is installed in this environment")
    assert "conda install" in refusal("train", f"{host}/small_ciou")


@pytest.mark.parametrize("name", recipes.shipped())
def test_each_recipe_is_found_by_name_and_given_to_its_host(name):
    assert host_name(resolve(name)) == name.partition("/")[0]
    assert recipes.shipped()[name].read_text().startswith("# ")


@pytest.mark.parametrize(
    ("breakage", "fix"),
    [
        ("sys.modules['mmcv._ext'] = None", "full mmcv"),
        ("import mmcv; mmcv.__version__ = '2.2.0'", "install mmcv 2.1"),
        ("sys.modules['pkg_resources'] = None", "setuptools<81"),
    ],
)
@MMDET
def test_a_broken_host_is_named_with_its_fix(breakage, fix, tmp_path):
    import mmdet

    if mmdet.__version__ != "3.3.0":
        pytest.skip("the maintained fork does not break in these ways")
    program = f"import sys; {breakage}; from ciou_plugin.cli import main; main(['train', 'mmdet/small_ciou'])"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=tmp_path)
    assert fix in done.stderr and "Traceback" not in done.stderr


def test_the_cause_behind_another_error_is_found():
    error = UserError("The config does not load.")
    error.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    assert "disk is full" in explain(error)


def test_a_fault_of_ours_keeps_its_traceback():
    assert explain(ZeroDivisionError()) is None


def test_help_imports_nothing_heavy():
    program = "import sys, ciou_plugin.cli.app; print({'torch', 'numpy', 'numba', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@MMDET
def test_the_garbage_collector_pauses_while_a_command_imports_its_host(tmp_path):
    program = """import atexit, gc
from ciou_plugin.cli import main
phases = []
gc.callbacks.append(lambda phase, _: phases.append(phase))
atexit.register(lambda: print(phases.count("start"), gc.isenabled()))
main(["adapt", "mmdet/small_ciou", "-o", "mine.py"])"""
    *_, passes, is_enabled = subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path).split()
    assert int(passes) < 3 and is_enabled == "True"


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the setting is glibc's")
def test_a_commands_process_uses_the_memory_of_one_batch_again_for_the_next():
    program = """import resource
from ciou_plugin.engine.processes import own_process
for prepare in (lambda: None, own_process):
    prepare()
    for batch in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        [b"x" * 2**20 for _ in range(100)]
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)"""
    faults_as_library, faults_as_command = map(int, subprocess.check_output([sys.executable, "-c", program]).split())
    assert faults_as_command < faults_as_library / 10
