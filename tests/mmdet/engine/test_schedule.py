import pytest
import torch
from mmengine.registry import PARAM_SCHEDULERS

from ciou_plugin.data.shapes import CLASSES
from ciou_plugin.mmdet.engine.data import set_data
from ciou_plugin.mmdet.engine.schedule import fit_schedule
from tests.configs import changed


def fitted(recipe, shapes, *options, epochs=None, batch_size=None):
    """On 24 images."""
    config = changed(f"mmdet/{recipe}", options).fine_tuned(None, epochs, batch_size)
    set_data(config.cfg, shapes / "train.json", shapes / "val.json", CLASSES)
    return config.cfg, fit_schedule(config)


def rates(cfg, iterations):
    """Of MMEngine's own schedulers, as shares of the base rate."""
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=cfg.optim_wrapper.optimizer.lr)
    defaults = {"optimizer": optimizer, "end": iterations}
    schedulers = [PARAM_SCHEDULERS.build(each, default_args=defaults) for each in cfg.param_scheduler]
    found = []
    for _ in range(iterations):
        found.append(optimizer.param_groups[0]["lr"] / cfg.optim_wrapper.optimizer.lr)
        optimizer.step()
        for scheduler in schedulers:
            assert not scheduler.by_epoch
            scheduler.step()
    return found


@pytest.mark.parametrize("recipe", ["faster_rcnn_ciou", "yolox_ciou", "rtmdet_ciou", "ssd_ciou", "small_ciou"])
@pytest.mark.parametrize("epochs", [1, 7])
def test_the_rate_warms_up_peaks_and_decays_within_the_epochs(recipe, epochs, shapes):
    cfg, _ = fitted(recipe, shapes, epochs=epochs, batch_size=1)
    assert (
        cfg.train_cfg.get("max_epochs", epochs) == epochs and cfg.train_cfg.get("max_iters", 24 * epochs) == 24 * epochs
    )
    found = rates(cfg, 24 * epochs)
    assert found[0] < 0.1 and max(found[: len(found) // 4]) > 0.85 and found[-1] < 0.15


def test_decay_steps_keep_their_place_in_the_run(shapes):
    found = rates(fitted("faster_rcnn_ciou", shapes, epochs=3)[0], 36)
    assert [found[at] for at in (23, 24, 32, 33)] == pytest.approx([1, 0.1, 0.1, 0.01])


def test_hooks_follow_and_what_the_user_typed_stays(shapes):
    cfg, lines = fitted("yolox_ciou", shapes, "train_cfg.val_interval=7", epochs=40)
    switch, _, average = cfg.custom_hooks
    assert (cfg.train_cfg.val_interval, cfg.default_hooks.checkpoint.interval, switch.num_last_epochs) == (7, 1, 2)
    assert cfg.param_scheduler[-1].begin == (40 - 2) * 3
    assert 1 / average.momentum < 120 / 10 and "num_last_epochs=2" in "".join(lines)
    assert fitted("rtmdet_ciou", shapes, epochs=30)[0].custom_hooks[1].switch_epoch == 28


@pytest.mark.parametrize(
    ("options", "batch", "rate"),
    [
        ((), 1, 0.01),
        ((), 16, 0.02),
        (("optim_wrapper.optimizer.lr=0.3",), 1, 0.3),
        (("auto_scale_lr.enable=True",), 1, 0.02),
    ],
)
def test_the_rate_follows_the_batch_unless_it_is_set_otherwise(options, batch, rate, shapes):
    cfg, [line] = fitted("faster_rcnn_ciou", shapes, *options, batch_size=batch)
    assert (cfg.train_dataloader.batch_size, cfg.optim_wrapper.optimizer.lr) == (
        batch,
        rate,
    ) and "learning rate" in line


def test_a_rate_that_was_published_for_another_batch_is_not_used_in_silence(shapes):
    assert "for 16 images in a step, not 2" in fitted("faster_rcnn_ciou", shapes)[1][0]
    assert fitted("faster_rcnn_ciou", shapes, "auto_scale_lr.enable=True")[1] == fitted("small_ciou", shapes)[1] == []


def test_boxinsts_own_warm_up_is_rescaled(shapes):
    config = changed("mmdet::boxinst/boxinst_r50_fpn_ms-90k_coco.py").fine_tuned(None, 15, 2)
    set_data(config.cfg, shapes / "train.json", shapes / "val.json", CLASSES)
    fit_schedule(config)
    assert (config.cfg.train_cfg.max_iters, config.cfg.model.mask_head.warmup_iters) == (180, 20)
