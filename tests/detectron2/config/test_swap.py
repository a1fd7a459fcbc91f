import pickle

import pytest
from detectron2.config import LazyConfig, get_cfg, instantiate

from ciou_plugin.detectron2 import CIoUCascadeROIHeads, add_ciou_config
from ciou_plugin.detectron2.config.reading import config_path
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.recipes import FOLDER
from ciou_plugin.hosts.swap import Swap
from ciou_plugin.ops.loss_table import LOSSES
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.configs import changed
from tests.detectron2 import models

RECIPES = FOLDER / "detectron2"
ADAPT = Swap("ciou", nms=RECIPE_NMS)
FASTER = "detectron2::COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"
LAZY_MASK = "detectron2::COCO-InstanceSegmentation/mask_rcnn_R_50_FPN_1x.py"


def settings(config, swap=models.NOTHING, *options):
    return dict(line.split(" = ", 1) for line in changed(str(config), options, swap).text.splitlines())


def differences(one, other):
    return {key: other.get(key) for key in one.keys() | other.keys() if one.get(key) != other.get(key)}


@pytest.fixture
def lazy_cascade(tmp_path):
    path = tmp_path / "cascade.py"
    path.write_text(
        "from ciou_plugin.detectron2 import load_lazy_config\n"
        f"globals().update(load_lazy_config({LAZY_MASK!r}))\n"
        "model = load_lazy_config('detectron2::common/models/cascade_rcnn.py').model\n"
    )
    return path


@pytest.mark.parametrize("recipe", sorted(RECIPES.glob("*_ciou.*")), ids=lambda path: path.stem)
def test_a_giou_recipe_differs_from_its_twin_in_the_loss_type_alone(recipe):
    ciou, giou = settings(recipe), settings(recipe.with_name(recipe.name.replace("_ciou", "_giou")))
    found = differences(ciou, giou)
    assert set(found.values()) == {"'giou'"} and all(key.lower().endswith("loss_type") for key in found)
    assert settings(recipe, Swap("giou")) == giou
    assert settings(recipe, ADAPT) == ciou


@pytest.mark.parametrize("name", ["faster_rcnn", "mask_rcnn", "cascade_rcnn", "retinanet", "fcos"])
def test_a_recipe_is_what_adapt_makes_of_its_stock_config_but_for_the_rpn(name):
    (recipe,) = RECIPES.glob(f"{name}_ciou.*")
    found = differences(settings(f"detectron2::{models.STOCK[name][0]}", ADAPT), settings(recipe))
    assert all(key.startswith(("MODEL.RPN.BBOX_REG_LOSS", "MODEL.PROPOSAL_GENERATOR", "model.nms.")) for key in found)
    assert changed(recipe).detector.final == changed(f"detectron2::{models.STOCK[name][0]}").adapted().detector.final


@pytest.mark.parametrize("name", ["cascade_rcnn", "retinanet", "fcos"])
def test_the_written_config_is_the_job_and_can_be_adapted_again(name, tmp_path, monkeypatch):
    config = models.config(name, Swap("ciou-ungated", 3, RECIPE_NMS))
    first = tmp_path / f"first{config_path(config.source).suffix}"
    config.save(first)
    assert any("ciou" in line for line in config.changes)
    assert changed(str(first)).checked().text == config.checked().text

    tuned, second = Swap(nms=NMSOptions(iou_threshold=0.7, criterion="diou")), first.with_stem("second")
    changed(str(first), swap=tuned).save(second)
    moved = tmp_path.rename(tmp_path.with_name(f"{tmp_path.name} moved é"))
    monkeypatch.chdir("/")
    assert settings(moved / second.name) == settings(moved / first.name, tuned)
    assert changed(str(moved / second.name)).checked().detector.final.ours == tuned.nms


@pytest.mark.parametrize("recipe", ["faster_rcnn_ciou.yaml", "retinanet_giou.yaml", "fcos_ciou.py"])
def test_every_loss_and_weight_swaps_into_an_adapted_config(recipe):
    texts = set()
    for loss in LOSSES:
        config = changed(str(RECIPES / recipe), swap=Swap(loss, 7))
        assert {head.loss for head in config.heads()} == {LOSSES[loss].kind}
        assert [head.weight for head in config.detector.losses] == ([2, 7] if "rcnn" in recipe else [7])
        texts.add(config.text)
    assert len(texts) == len(LOSSES)


@pytest.mark.parametrize("name", ["cascade_rcnn", "fcos"])
def test_stock_nms_comes_back_and_a_loss_alone_does_not_bring_ours(name, tmp_path):
    adapted = tmp_path / f"adapted{models.config(name).path.suffix}"
    models.config(name, ADAPT).save(adapted)
    for config, has_ours in [(changed(str(adapted)), True), (changed(str(adapted), swap=Swap(nms="stock")), False)]:
        assert ("ClusterNMS" in repr(models.build_model(config.copy(), "abc", "cpu"))) is has_ours
    assert "ClusterNMS" not in repr(models.model(name, Swap("ciou")))


def test_nms_only_leaves_even_detectron2s_own_ciou_loss_as_it_was():
    option = "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE=ciou"
    stock, ours = (models.model("faster_rcnn", swap, option) for swap in (Swap(), Swap(nms=RECIPE_NMS)))
    assert ours.roi_heads.box_predictor.box_loss is not None
    assert models.losses(ours)["loss_box_reg"].item() == pytest.approx(models.losses(stock)["loss_box_reg"].item())


def test_adapt_names_the_weight_that_replaces_smooth_l1_and_keeps_an_iou_losss_own(tmp_path):
    assert "weight 10 follows Detectron2's" in "\n".join(changed(FASTER, swap=ADAPT).changes)
    own = ("MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_TYPE=giou", "MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT=4")
    assert settings(FASTER, ADAPT, *own)["MODEL.ROI_BOX_HEAD.BBOX_REG_LOSS_WEIGHT"] == "4.0"


def test_an_adapted_lazy_cascade_builds_with_detectron2s_own_loader_and_survives_saving(lazy_cascade, tmp_path):
    changed(str(lazy_cascade), swap=ADAPT).save(tmp_path / "ours.py")
    LazyConfig.save(LazyConfig.load(str(tmp_path / "ours.py")), str(tmp_path / "saved.yaml"))
    cfg = LazyConfig.load(str(tmp_path / "saved.yaml"))
    for head in cfg.model.roi_heads.box_heads:
        head.fc_dims = [8]
    heads = instantiate(cfg.model.roi_heads)
    assert type(heads) is CIoUCascadeROIHeads
    for stage in heads.box_predictor:
        assert (stage.box_reg_loss_type, stage.nms.options) == ("ciou", RECIPE_NMS)
        assert stage.loss_weight == {"loss_cls": 1, "loss_box_reg": 10}
    assert changed(str(tmp_path / "saved.yaml")).summary.iou_types == ("bbox", "segm")


def test_a_lazy_cascade_that_would_ignore_our_nms_is_refused(lazy_cascade, tmp_path):
    changed(str(lazy_cascade), swap=ADAPT).save(tmp_path / "ours.py")
    stock_heads = "model.roi_heads._target_=detectron2.modeling.roi_heads.CascadeROIHeads"
    with pytest.raises(UserError, match="CascadeROIHeads would ignore it"):
        changed(tmp_path / "ours.py", [stock_heads]).checked()


def test_parts_that_cannot_be_swapped_are_named():
    rpn = changed("detectron2::COCO-Detection/rpn_R_50_FPN_1x.yaml", swap=ADAPT).checked()
    assert any("The NMS stays as it is" in line for line in rpn.changes) and rpn.detector.final is None
    with pytest.raises(UserError, match="RROIHeads is neither a stock class for axis-aligned boxes"):
        changed(FASTER, ("MODEL.ROI_HEADS.NAME=RROIHeads",), ADAPT).checked()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("detectron2::Misc/semantic_R_50_FPN_1x.yaml", (), ADAPT), "its model has no box head"),
        (("detectron2::COCO-Detection/nothing.yaml",), "model zoo has no COCO-Detection/nothing.yaml"),
        (("detectron2::common/optim.py",), "defines no model"),
        ((FASTER, ("SOLVER.MAX_ITERS=5",)), "no key SOLVER.MAX_ITERS: did you mean SOLVER.MAX_ITER"),
        ((FASTER, ("SOLVER.MAX_ITER=many",)), "SOLVER.MAX_ITER=many cannot be applied"),
        ((FASTER, ("MODEL.ROI_HEADS.NAME=Mine",)), "No object named 'Mine'"),
        ((FASTER, ("MODEL.CIOU.NMS.DECAY=distance",)), "StandardROIHeads would ignore it"),
        ((str(RECIPES / "small_ciou.yaml"), ("MODEL.CIOU.NMS.DECAY=linear",)), "decay is 'linear'"),
        ((LAZY_MASK, ("train.max_iters=5",)), "no key train.max_iters: did you mean train.max_iter"),
        ((LAZY_MASK, ("model.roi_heads.box_predictor.nms_thresh=0.6",)), "no key"),
        ((str(RECIPES / "fcos_ciou.py"), ("model.nms.sigma=-1",)), "sigma is -1"),
    ],
)
def test_a_mistake_gets_one_sentence(arguments, message):
    with pytest.raises(UserError, match=message) as caught:
        changed(*arguments).checked()
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("MODEL: {TYPO: 1}", "MODEL.TYPO"),
        ("MODEL: [", "cannot load"),
        ("", "broken.yaml holds no settings"),
        ("# to do", "broken.yaml holds no settings"),
        ("- a list", "broken.yaml holds no settings"),
        ("_BASE_: empty.yaml", "empty.yaml holds no settings"),
        ("_BASE_: gone.yaml", "gone.yaml does not exist"),
    ],
)
def test_a_broken_yaml_file_gets_one_sentence(text, message, tmp_path):
    (tmp_path / "broken.yaml").write_text(text)
    (tmp_path / "empty.yaml").touch()
    with pytest.raises(UserError, match=message):
        changed(str(tmp_path / "broken.yaml")).checked()


def test_adapt_refuses_a_file_name_of_the_other_kind(tmp_path):
    with pytest.raises(UserError, match=r"end its name in \.yaml"):
        changed(FASTER, swap=ADAPT).save(tmp_path / "ours.py")
    assert not any(tmp_path.iterdir())


def test_options_take_the_spellings_that_people_type():
    options = ("SOLVER.BASE_LR=1", "MODEL.MASK_ON=true", "OUTPUT_DIR=2024", "SEED=3", "SOLVER.STEPS=[5,8]")
    found = differences(settings(FASTER), settings(FASTER, Swap(), *options))
    assert [found[option.split("=")[0]] for option in options] == ["1.0", "True", "'2024'", "3", "(5, 8)"]


def test_a_description_names_the_configs_own_data_and_is_the_same_each_time():
    config = changed(
        "detectron2::new_baselines/mask_rcnn_R_50_FPN_100ep_LSJ.py", ("train.seed=4",)
    )  # it holds a lambda
    about = config.summary
    assert config.text == changed(config.source, ("train.seed=4",)).text != config.adapted().text
    assert (about.val.annotations.name, about.train[0].images.name) == ("instances_val2017.json", "train2017")
    assert (about.classes[0], about.seed, about.work_dir, config.detector.cap) == ("person", 4, None, 100)


def test_our_keys_touch_only_the_config_that_they_are_added_to():
    cfg = get_cfg()
    add_ciou_config(cfg)
    cfg.merge_from_file(str(RECIPES / "retinanet_giou.yaml"))
    assert pickle.loads(pickle.dumps(cfg.clone())) == cfg  # as `launch` hands it to its processes
    assert RECIPE_NMS.decay == cfg.MODEL.CIOU.NMS.DECAY
    assert "CIOU" not in get_cfg().MODEL and type(get_cfg()) is not type(cfg)


@pytest.mark.slow
def test_every_model_zoo_config_is_adapted_or_refused_with_a_reason(tmp_path):
    zoo = config_path(FASTER).parent.parent
    paths = [path for path in zoo.glob("*/*.*") if path.suffix in (".yaml", ".py") and path.parent.name != "common"]
    refused = {}
    for number, path in enumerate(paths):
        try:
            config, output = (
                changed(f"detectron2::{path.relative_to(zoo)}", swap=ADAPT),
                tmp_path / f"{number}{path.suffix}",
            )
            assert any("ciou" in line for line in config.changes)
            config.save(output)
            assert changed(str(output)).checked().text == config.checked().text
        except UserError as error:
            refused[path.name] = str(error)
    print(f"{len(paths) - len(refused)} of {len(paths)} adapted; refused: {refused}")
    assert len(paths) > 100
    assert all(name.startswith(("semantic", "mmdet", "torchvision_imagenet")) for name in refused), refused


def test_a_training_script_cannot_freeze_our_nms_onto_stock_heads():
    cfg = get_cfg()
    add_ciou_config(cfg)
    cfg.merge_from_file(str(config_path(FASTER)))
    cfg.clone().freeze()
    cfg.MODEL.CIOU.NMS.DECAY = "distance"
    with pytest.raises(UserError, match="CIoUStandardROIHeads"):
        cfg.freeze()


def test_an_option_switches_off_a_setting_that_holds_text():
    assert changed("detectron2/small_ciou", ["MODEL.CIOU.NMS.DECAY=None"]).detector.final.ours.decay is None


def test_a_backbone_without_a_classifier_is_not_given_the_datas_classes(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from ciou_plugin.detectron2 import load_lazy_config\n"
        f"globals().update(load_lazy_config({LAZY_MASK!r}))\n"
        "model.backbone.bottom_up.num_classes = None\n"
    )
    assert changed(tmp_path / "mine.py").class_count_keys() == ["model.roi_heads.num_classes"]
    assert changed(tmp_path / "mine.py").with_classes("abc").edits == {"model.roi_heads.num_classes": 3}


def test_a_config_that_is_a_link_keeps_the_base_beside_the_link(tmp_path):
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/top.yaml").write_text("_BASE_: base.yaml")
    (tmp_path / "base.yaml").write_text(f"_BASE_: {FASTER}\nSEED: 7")
    (tmp_path / "top.yaml").symlink_to(tmp_path / "elsewhere/top.yaml")
    written = changed(tmp_path / "top.yaml").adapted().save(tmp_path / "ours.yaml")
    assert changed(written).summary.seed == 7


def test_a_lazy_configs_seed_may_be_none():
    assert changed("detectron2/fcos_ciou", ["train.seed=None"]).summary.seed is None


def test_a_reference_to_no_setting_gets_one_sentence():
    with pytest.raises(UserError, match=r"cannot use .*nowhere"):
        _ = changed("detectron2/fcos_ciou", {"train.output_dir": "${nowhere}"}).summary
