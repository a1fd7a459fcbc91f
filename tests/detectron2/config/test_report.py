"""Configs written by hand, or dumped by another release: what is refused, in the host's own tools too."""

import functools
import http.server
import threading

import pytest
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from detectron2.modeling.roi_heads import CascadeROIHeads

from ciou_plugin.detectron2 import add_ciou_config
from ciou_plugin.detectron2.config.reading import config_path
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.hosts.swap import Swap
from tests.configs import changed
from tests.detectron2 import models

FASTER = "detectron2::COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml"


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("MODEL.CIOU.ASPECT_GATE", 0.3, "StandardROIHeads would ignore it: set MODEL.ROI_HEADS.NAME to CIoUStandard"),
        ("MODEL.CIOU.ASPECT_GATE", 0.0, "StandardROIHeads would ignore it"),
        ("MODEL.CIOU.NMS.MAX_NUM", 5, "StandardROIHeads would ignore it"),
        ("MODEL.RETINANET.BBOX_REG_LOSS_WEIGHT", 2.0, "GeneralizedRCNN would ignore it"),
    ],
)
def test_our_keys_on_stock_heads_are_refused_by_us_and_by_the_hosts_predictor(key, value, message):
    with pytest.raises(UserError, match=message):
        changed(FASTER, (f"{key}={value}",)).checked()
    cfg = get_cfg()
    add_ciou_config(cfg)
    cfg.merge_from_file(str(config_path(FASTER)))
    cfg.merge_from_list([key, value])
    with pytest.raises(UserError, match=message):
        DefaultPredictor(cfg)


def test_a_comment_does_not_make_a_yaml_config_a_lazy_one(tmp_path):
    path = tmp_path / "commented.yaml"
    path.write_text(f"# In a LazyConfig this would be _target_: GeneralizedRCNN\n_BASE_: {FASTER}\n")
    assert changed(path).suffixes == (".yaml", ".yml")


@pytest.fixture
def address(tmp_path, monkeypatch):
    """That of a local server for the folder `tmp_path`, where Detectron2 also keeps its downloads."""
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("base", [FASTER, "ciou::faster_rcnn_ciou"])
def test_a_base_may_be_a_web_address_with_bases_of_its_own(base, address, tmp_path):
    (tmp_path / "far.yaml").write_text(f"_BASE_: {base}\nSEED: 7")
    (tmp_path / "near.yaml").write_text("_BASE_: far.yaml")
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {address}/near.yaml")
    config = changed(tmp_path / "mine.yaml").adapted()
    written = changed(config.save(tmp_path / "out.yaml"))
    assert written.summary.seed == 7 and written.detector == changed(config_path(base)).adapted().detector


def test_a_base_that_its_server_lacks_is_one_sentence(address, tmp_path):
    (tmp_path / "mine.yaml").write_text(f"_BASE_: {address}/gone.yaml")
    with pytest.raises(UserError, match=r"cannot load .*mine\.yaml .*404"):
        changed(tmp_path / "mine.yaml")


def test_a_setting_that_the_chosen_loss_lacks_is_refused():
    with pytest.raises(UserError, match="the loss 'giou' would ignore it"):
        changed(resolve("detectron2/small_giou"), ("MODEL.CIOU.ASPECT_GATE=0.3",)).checked()


def test_the_stock_cascade_does_not_run_its_own_nms_in_place_of_ours():
    model = models.model("cascade_rcnn", Swap(nms="ours"))
    model.roi_heads.__class__ = CascadeROIHeads
    with pytest.raises(UserError, match="CIoUCascadeROIHeads"):
        models.detections(model)


def test_an_unknown_key_is_named_with_its_likely_causes(tmp_path):
    (tmp_path / "a.yaml").write_text("SOLVER: {NUM_DECAYS: 3, MAX_ITER: 5}")
    with pytest.raises(UserError, match=r"SOLVER\.NUM_DECAYS.*a newer Detectron2"):
        changed(str(tmp_path / "a.yaml")).checked()


@pytest.mark.parametrize("name", ["faster_rcnn", "retinanet", "fcos"])
def test_a_written_config_has_the_datas_classes(name, tmp_path):
    config = models.config(name, Swap(nms="ours"))
    output = tmp_path / f"out{config.path.suffix}"
    config.with_classes(["a", "b", "c"]).save(output)
    written = changed(str(output))
    assert {written.get(key) for key in written.class_count_keys()} == {3}


@pytest.mark.parametrize(
    ("recipe", "key"), [("small_ciou", "MODEL.RETINANET.NMS_THRESH_TEST"), ("fcos_ciou", "model.test_nms_thresh")]
)
def test_an_option_for_the_hosts_nms_threshold_reaches_our_nms(recipe, key):
    final = changed(resolve(f"detectron2/{recipe}"), (f"{key}=0.3",)).checked().detector.final
    assert final.ours.iou_threshold == final.stock_threshold == 0.3


def test_the_score_threshold_of_another_family_is_refused():
    with pytest.raises(UserError, match=r"set MODEL\.RETINANET\.SCORE_THRESH_TEST"):
        changed(resolve("detectron2/small_ciou"), ("MODEL.ROI_HEADS.SCORE_THRESH_TEST=0.7",)).checked()


def test_an_option_for_the_nms_that_the_swap_takes_out_is_lost():
    stock, ours = "MODEL.ROI_HEADS.NMS_THRESH_TEST", "MODEL.CIOU.NMS.SIGMA"
    assert changed(FASTER, (f"{stock}=0.3",), Swap(nms="ours")).lost_options == (stock,)
    recipe = resolve("detectron2/small_ciou")
    assert changed(recipe, (f"{ours}=0.3",), Swap(nms="stock")).lost_options == (ours,)


def test_a_shared_setting_never_changes_the_rpns_loss_unasked():
    recipe = resolve("detectron2/faster_rcnn_ciou")
    with pytest.raises(UserError, match=r"also change the loss at MODEL\.RPN"):
        changed(recipe, ("MODEL.RPN.BBOX_REG_LOSS_TYPE=giou",), Swap("alpha-ciou")).checked()
