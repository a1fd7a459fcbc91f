"""The one swap policy, through both real hosts."""

from dataclasses import dataclass, replace

import pytest

from ciou_plugin import load_config
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.detector import Loss
from ciou_plugin.hosts.discovery import resolve
from ciou_plugin.hosts.swap import PER_DETECTION, Swap
from ciou_plugin.ops.loss_table import LOSSES
from ciou_plugin.ops.options import RECIPE_NMS, NMSOptions
from tests.configs import changed

TUNED = NMSOptions(criterion="diou", decay="overlap", sigma=0.5, max_num=7)


@dataclass
class Host:
    small: str
    rcnn: str
    suffix: str
    gate: str
    cap: str

    def config(self, *options, **swap):
        return changed(resolve(self.small), options, Swap(**swap))


HOSTS = {
    "mmdet": Host(
        "mmdet/small_ciou",
        "mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
        ".py",
        "model.bbox_head.loss_bbox.aspect_gate",
        "model.test_cfg.max_per_img",
    ),
    "detectron2": Host(
        "detectron2/small_ciou",
        "detectron2::COCO-Detection/faster_rcnn_R_50_FPN_1x.yaml",
        ".yaml",
        "MODEL.CIOU.ASPECT_GATE",
        "TEST.DETECTIONS_PER_IMAGE",
    ),
}


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.host(name)) for name in HOSTS])
def host(request):
    return HOSTS[request.param]


@pytest.fixture
def tuned(host, tmp_path):
    path = tmp_path / f"tuned{host.suffix}"
    host.config(nms=TUNED).save(path)
    return path


def detector(config):
    return load_config(config).checked().detector


def test_each_flag_of_adapt_changes_only_what_it_names(tuned, command):
    before = detector(tuned)
    (head,) = before.losses
    for number, (flags, expected) in enumerate(
        [
            (["--loss", "giou"], replace(before, losses=(replace(head, loss=Loss("giou")),))),
            (["--loss-weight", 7], replace(before, losses=(replace(head, weight=7),))),
            (["--nms-only"], before),
            ([], before),
            (["--reset-nms"], replace(before, nms=(replace(before.final, ours=replace(RECIPE_NMS, max_num=7)),))),
        ]
    ):
        output = tuned.with_stem(f"out{number}")
        command("adapt", tuned, *flags, "-o", output)
        assert detector(output) == expected, flags


def test_a_loss_alone_does_not_bring_our_nms_but_adapting_does(host):
    assert detector(changed(host.rcnn, swap=Swap("giou"))).final.ours is None
    assert detector(changed(host.rcnn).adapted("giou")).final.ours == RECIPE_NMS


def test_the_rpn_of_a_stock_rcnn_keeps_its_loss(host):
    stock, adapted = detector(changed(host.rcnn)), detector(changed(host.rcnn).adapted())
    assert [head.rpn for head in adapted.losses] == [True, False]
    assert adapted.losses[0] == stock.losses[0] and adapted.losses[1].loss == Loss("ciou", ours=True)


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_of_the_table_goes_in_and_out_again(host, name, tmp_path):
    output = tmp_path / f"out{host.suffix}"
    host.config(loss=name).save(output)
    row = LOSSES[name]
    assert detector(output).losses[0].loss == Loss(row.kind, name != "giou", row.settings)
    assert detector(changed(str(output), swap=Swap("ciou"))) == detector(host.config())


def test_an_unknown_loss_is_refused_with_the_choices(host):
    with pytest.raises(UserError, match=r"No loss is called 'cious'.*giou, diou"):
        host.config(loss="cious").checked()


def test_a_setting_of_the_loss_is_honoured_or_refused(host, tmp_path):
    option = f"{host.gate}=0.3"
    assert detector(host.config(option, loss="ciou")).losses[0].loss.settings == {"aspect_gate": 0.3}
    assert host.config(option, loss="giou").lost_options == (host.gate,)
    with pytest.raises(UserError, match="would have no effect"):
        host.config(option, loss="giou").save(tmp_path / f"out{host.suffix}")


def test_no_file_that_a_config_inherits_from_is_overwritten(tuned, command):
    second, third = tuned.with_stem("second"), tuned.with_stem("third")
    command("adapt", tuned, "--loss", "diou", "-o", second)
    command("adapt", second, "--loss", "iou", "-o", third)
    (link := tuned.with_stem("link")).symlink_to(tuned)
    text = tuned.read_text()
    for base in (tuned, second, third, link):
        assert "builds on" in command("adapt", third, "-o", base, "--force", refused=True)
    assert tuned.read_text() == text
    command("adapt", second, "--loss", "giou", "-o", third, "--force")
    assert detector(third).losses[0].loss == Loss("giou")


def test_both_sides_of_an_nms_comparison_get_one_threshold_and_cap(host, tmp_path):
    output = tmp_path / f"out{host.suffix}"
    host.config(nms=replace(RECIPE_NMS, max_num=10, min_score=0.1)).save(output)
    stock, ours = map(detector, changed(str(output)).nms_pair())
    assert stock.final.ours is None and ours.final.ours == replace(RECIPE_NMS, max_num=10)
    assert (stock.cap, stock.score_threshold) == (ours.cap, ours.score_threshold) == (10, 0.1)


def test_limits_rise_for_dense_data_unless_an_option_sets_them(host):
    dense = detector(changed(host.rcnn, swap=Swap(max_dets=2000)))
    assert dense.cap == 2000 and len(dense.limits) == 3
    assert all(limit.value >= 2000 * PER_DETECTION[limit.counts] for limit in dense.limits)
    about = host.config(f"{host.cap}=50", max_dets=2000).checked()
    assert about.detector.cap == 50 and not about.lost_options
    assert any("at most 50 detections" in line for line in about.changes)


def test_a_fault_in_our_own_code_is_not_blamed_on_the_config(host, monkeypatch):
    monkeypatch.setattr("ciou_plugin.hosts.swap._loss_for", lambda head, name: {}[name])
    with pytest.raises(KeyError):
        host.config(loss="diou", loss_weight=1.25).checked()


def test_asking_for_a_lower_score_lowers_the_threshold_and_our_cut(host):
    config = host.config(nms=replace(RECIPE_NMS, min_score=0.4))
    for score, expected in [(0.5, (0.05, 0.4)), (0.2, (0.05, 0.2)), (0.01, (0.01, 0.01))]:
        lowered = config.down_to(score).detector
        assert (lowered.score_threshold, lowered.min_score) == expected
