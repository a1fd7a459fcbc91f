"""A registered loss in each real host: in configs, in training and in comparisons."""

import json
import re
from pathlib import Path

import pytest
import torch

from ciou_plugin import UserError, compare, load_config, register_loss, train
from ciou_plugin.experiments.compare.plan import Design, make_plan
from ciou_plugin.experiments.compare.rows import inputs_of, script_facts
from tests.ops.helpers import python

pytestmark = pytest.mark.usefixtures("own_losses")
EXAMPLE = re.search(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/losses.md").read_text("utf-8"), re.S)[1]
IN_THE_HOST = {
    "mmdet": """
from mmengine import Config
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
register_all_modules()
loss = MODELS.build(Config.fromfile(sys.argv[1]).model).bbox_head.loss_bbox
""",
    "detectron2": """
from detectron2.config import get_cfg
from detectron2.modeling import build_model
from ciou_plugin.detectron2 import add_ciou_config
add_ciou_config(cfg := get_cfg())
cfg.merge_from_file(sys.argv[1])
cfg.MODEL.DEVICE = "cpu"
loss = build_model(cfg).box_loss
""",
}


@pytest.fixture
def example(tmp_path):
    (tmp_path / "my_losses.py").write_text(EXAMPLE)
    return tmp_path / "my_losses.py"


def diou(pred, target):
    shared = (torch.min(pred[:, 2:], target[:, 2:]) - torch.max(pred[:, :2], target[:, :2])).clamp(min=0).prod(1)
    union = (pred[:, 2:] - pred[:, :2]).prod(1) + (target[:, 2:] - target[:, :2]).prod(1) - shared
    around = torch.max(pred[:, 2:], target[:, 2:]) - torch.min(pred[:, :2], target[:, :2])
    offset = (pred[:, :2] + pred[:, 2:] - target[:, :2] - target[:, 2:]) / 2
    return 1 - shared / (union + 1e-9) + offset.square().sum(1) / (around.square().sum(1) + 1e-9)


def test_a_copy_of_diou_moves_the_weights_as_diou_does(small, tmp_path):
    register_loss("copy")(diou)

    def weights(loss):
        run = train(small.config(steps=2), small.folder, loss=loss, work_dir=tmp_path / loss)
        stored = torch.load(run.checkpoint, weights_only=False)
        return torch.cat([each.flatten().float() for each in (stored.get("state_dict") or stored["model"]).values()])

    ours, copy, other = map(weights, ("diou", "copy", "giou"))
    assert (copy - ours).norm() < 0.01 * (other - ours).norm()


def test_the_manuals_loss_is_written_into_a_config_that_the_host_loads_by_itself(small, example, command, tmp_path):
    config = load_config(f"{small.host}/small_ciou")
    written = tmp_path / f"nwd{config.suffixes[0]}"
    command("adapt", config, "--import", example, "--loss", "nwd(constant=4)", "-o", written)
    assert load_config(written).detector.losses[0].loss.settings == {"constant": 4}
    boxes = "torch.tensor([[0.0, 0, 8, 8]]), torch.tensor([[4.0, 0, 12, 8]])"
    code = f"import sys, torch{IN_THE_HOST[small.host]}print(loss(*({boxes})).item() / getattr(loss, 'loss_weight', 1))"
    assert float(python("-c", code, written).split()[-1]) == pytest.approx(1 - torch.e**-1)


def test_rows_are_named_after_their_settings_and_an_edit_gives_other_runs(small, example):
    config = load_config(small.config(), imports=example)
    also = ("nwd", "nwd(constant=4)", "nwd( constant = 4 )", "ciou(aspect_gate=0)", "CIoU")
    models = make_plan([config], Design(also=also)).models
    assert [model.title for model in models] == ["GIoU", "CIoU", "nwd", "nwd (constant=4)", "CIoU (aspect_gate=0)"]
    before = inputs_of(models[2].config)
    example.write_text(EXAMPLE.replace("12.8", "3.0"))
    assert inputs_of(models[2].config) != before


def test_a_loss_of_a_script_is_known_by_its_code(small):
    def facts(scale):
        register_loss("mine")(lambda pred, target: scale * diou(pred, target))
        return script_facts(small.config().with_loss("mine"))

    assert facts(1) == facts(1) != facts(2)


@pytest.mark.parametrize("loss", ["tests.experiments.test_own_loss.diou", "root", "nwd(size=2)", "ciou(power=0)"])
def test_a_loss_that_cannot_train_is_refused_before_any_row_does(small, example, tmp_path, loss):
    register_loss("root")(lambda pred, target: (pred - target).square().sum(1).sqrt())
    with pytest.raises(UserError, match=r"is no class|No loss is called|perfect prediction|'size'|power is 0"):
        compare(small.config(), small.folder, also=loss, imports=example, work_dir=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_adapt_says_where_an_iou_loss_has_no_published_gain(small):
    stock = {
        "mmdet": "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        "detectron2": "COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
    }
    assert any(
        "no published gain" in line for line in load_config(f"{small.host}::{stock[small.host]}").adapted().changes
    )


@pytest.mark.slow
@pytest.mark.guard
def test_the_manuals_loss_and_a_scripts_are_compared_until_the_precision_is_reached(small, example, command, tmp_path):
    register_loss("mine")(lambda pred, target: (pred - target).abs().mean(1) / 50)
    losses = ["--import", example, "--also", "nwd(constant=4),mine", "--work-dir", tmp_path / "out", "-j", 1]
    seeds = ["--seeds", 1, "--first-seed", 7, "--precision", 0.01, "--max-seeds", 2]
    found = json.loads(command("compare", *small.arguments(steps=3), *losses, *seeds, "--json"))
    assert [arm["model"] for arm in found["arms"][::2]] == ["GIoU", "CIoU", "nwd (constant=4)", "mine"]
    assert all([run["seed"] for run in arm["runs"]] == [7, 8] for arm in found["arms"])
    ends = sorted((tmp_path / "out").glob("runs/*/metrics.json"), key=lambda path: path.stat().st_mtime)
    assert ["seed7" in str(path.parent.name) for path in ends] == [True] * 4 + [False] * 4
    assert json.loads(command("compare", tmp_path / "out", "--json")) == found


@pytest.mark.host("mmdet")
def test_a_detr_matches_by_the_registered_loss_too(example):
    from ciou_plugin.mmdet import CompleteIoUCost

    config = load_config("mmdet::detr/detr_r50_8xb2-150e_coco.py", imports=example).with_loss("nwd(constant=4)")
    cost = dict(config.cfg.model.train_cfg.assigner.match_costs[-1])
    assert cost.pop("type") == "CompleteIoUCost" and CompleteIoUCost(**cost).keywords == {"constant": 4}


@pytest.mark.host("detectron2")
@pytest.mark.parametrize("recipe", ["fcos_ciou", "cascade_rcnn_ciou"])
def test_a_lazy_config_and_an_rcnn_keep_the_loss_when_written(example, recipe, tmp_path):
    config = load_config(f"detectron2/{recipe}", imports=example).with_loss("nwd(constant=4)")
    heads = load_config(config.save(tmp_path / f"mine{config.suffixes[0]}")).detector.losses
    assert all((head.loss.name, head.loss.settings) == (f"{example}:nwd", {"constant": 4}) for head in heads)
