from dataclasses import dataclass
from pathlib import Path

import pytest

from ciou_plugin import evaluate, load_config, train
from ciou_plugin.data.shapes import generate

SETTINGS = {
    "mmdet": {
        "steps": "train_cfg.max_iters={}",
        "save_every": "default_hooks.checkpoint.interval={}",
        "validate_every": "train_cfg.val_interval={}",
        "batch": "train_dataloader.batch_size={}",
        "lr": "optim_wrapper.optimizer.lr={}",
        "min_score": "model.test_cfg.score_thr={}",
        "drop_empty": "train_dataloader.dataset.filter_cfg.filter_empty_gt={}",
    },
    "detectron2": {
        "steps": "SOLVER.MAX_ITER={}",
        "save_every": "SOLVER.CHECKPOINT_PERIOD={}",
        "validate_every": "TEST.EVAL_PERIOD={}",
        "batch": "SOLVER.IMS_PER_BATCH={}",
        "lr": "SOLVER.BASE_LR={}",
        "min_score": "MODEL.RETINANET.SCORE_THRESH_TEST={}",
        "drop_empty": "DATALOADER.FILTER_EMPTY_ANNOTATIONS={}",
    },
}


@dataclass
class Small:
    """A host's small recipe, cut to a few steps."""

    host: str
    folder: Path

    def options(self, **changes):
        values = {"steps": 4, "save_every": 2, "validate_every": 1000, "batch": 2, "min_score": 0.001, **changes}
        return tuple(SETTINGS[self.host][name].format(value) for name, value in values.items())

    def arguments(self, **changes):
        return [f"{self.host}/small_ciou", "--data", self.folder, "--cfg-options", *self.options(**changes)]

    def config(self, epochs=None, **changes):
        options = self.options(**changes)[bool(epochs) :]
        return load_config(f"{self.host}/small_ciou", options).fine_tuned(None, epochs, None)

    def train(self, work_dir, seed=0, resume=False, amp=False, save_best=False, **changes):
        keywords = {"work_dir": work_dir, "seed": seed, "resume": resume, "amp": amp, "save_best": save_best}
        return train(self.config(**changes), self.folder, **keywords)

    def test(self, checkpoint, folder=None, work_dir=None):
        return evaluate(self.config(), folder or self.folder, checkpoint=checkpoint, work_dir=work_dir)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    generate(folder, train=16, val=5)
    return folder


@pytest.fixture(scope="session", params=[pytest.param(host, marks=pytest.mark.host(host)) for host in SETTINGS])
def small(request, shapes):
    return Small(request.param, shapes)


@pytest.fixture(scope="session")
def trained(small, tmp_path_factory):
    return small.train(tmp_path_factory.mktemp("trained"), steps=40, save_every=20, validate_every=20, save_best=True)
