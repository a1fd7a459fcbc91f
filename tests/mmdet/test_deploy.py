"""Through MMDeploy, a config with `ClusterNMS` gives the host's detections, or is refused."""

import numpy as np
import pytest
import torch
from mmcv.transforms import Compose
from mmdet.structures import DetDataSample
from mmdet.utils import get_test_pipeline_cfg
from mmengine import Config

pytest.importorskip("onnx")
pytest.importorskip("onnxruntime")

from ciou_plugin.data.records import Detections
from ciou_plugin.errors import UserError
from ciou_plugin.hosts.export.check import count_alike
from ciou_plugin.hosts.export.predictor import open_session
from ciou_plugin.hosts.swap import Swap
from tests.engine.exports import STRICT, pictures
from tests.mmdet import shrunken
from tests.mmdet.exportable import OURS, prepared, small

apis = pytest.importorskip("mmdeploy.apis")
RewriterContext = pytest.importorskip("mmdeploy.core").RewriterContext
pytestmark = pytest.mark.filterwarnings("ignore")


def deploy_cfg(backend="onnxruntime", masks=False, **post_processing):
    """As MMDeploy's own dynamic configs have it."""
    outputs = ["dets", "labels", "masks"][: 2 + masks]
    axes = {"input": {0: "batch", 2: "height", 3: "width"}} | {name: {0: "batch", 1: "num_dets"} for name in outputs}
    limits = dict(max_output_boxes_per_class=200, pre_top_k=5000, keep_top_k=100, background_label_id=-1)
    post_processing |= dict(score_threshold=0.05, iou_threshold=0.5, **limits)
    names = dict(input_names=["input"], output_names=outputs, dynamic_axes=axes)
    return Config(
        dict(
            onnx_config=dict(type="onnx", opset_version=11, keep_initializers_as_inputs=False, **names),
            codebase_config=dict(type="mmdet", task="ObjectDetection", post_processing=post_processing),
            backend_config=dict(type=backend),
        )
    )


def torch2onnx(cfg, model, image, folder, deploy):
    torch.save({"state_dict": model.state_dict()}, folder / "weights.pth")
    apis.torch2onnx(str(image.path), str(folder), "model.onnx", deploy, cfg, str(folder / "weights.pth"), "cpu")
    return open_session(folder / "model.onnx")


@pytest.mark.parametrize(
    "name", ["fcos", *(pytest.param(name, marks=pytest.mark.slow) for name in ("rtmdet", "yolox", "mask_rcnn", "gfl"))]
)
def test_torch2onnx_keeps_our_nms(name, tmp_path):
    cfg = small(name, OURS)
    model, _, images = prepared(cfg, tmp_path)
    cfg.model.test_cfg = model.test_cfg
    session = torch2onnx(cfg, model, images[1], tmp_path, deploy_cfg(masks=model.with_mask))
    pipeline, counts = Compose(get_test_pipeline_cfg(cfg)), []
    for image in images:
        inputs = pipeline({"img_path": str(image.path), "img_id": 0, "instances": []})["inputs"]
        batch = model.data_preprocessor({"inputs": [inputs], "data_samples": None})["inputs"]
        sample = DetDataSample(metainfo=dict(img_shape=batch.shape[2:], ori_shape=batch.shape[2:], scale_factor=(1, 1)))
        with torch.no_grad():
            right = model.predict(batch, [sample])[0].pred_instances.numpy()
        (dets,), (labels,), *masks = session.run(None, {"input": batch.numpy()})
        assert not dets[-1].any()
        found = Detections(dets[:-1, :4], dets[:-1, 4], labels[:-1])
        assert (
            count_alike(Detections(right.bboxes, right.scores, right.labels), found, STRICT)
            == len(right)
            == len(dets) - 1
        )
        assert [each.shape for each in masks] == [(1, len(dets), 28, 28)] * model.with_mask
        counts.append(len(right))
    assert min(counts) == 0
    assert max(counts) >= 8
    with pytest.raises(Exception, match="invalid dimensions"):
        session.run(None, {"input": np.zeros((2, 3, 128, 128), np.float32)})


@pytest.mark.parametrize(
    ("name", "backend", "reason"),
    [
        ("rtmdet/rtmdet-ins_tiny_8xb32-300e_coco", "onnxruntime", "RTMDetInsSepBNHead predicts by steps of its own"),
        ("fcos", "ncnn", "ncnn back end"),
    ],
)
def test_what_would_become_plain_nms_is_refused(name, backend, reason, tmp_path):
    cfg = small(name, OURS)
    deploy = deploy_cfg(backend)
    deploy.onnx_config.dynamic_axes = None
    with pytest.raises(UserError, match=reason):
        torch2onnx(cfg, shrunken.build(cfg), pictures(tmp_path)[1], tmp_path, deploy)
    assert not (tmp_path / "model.onnx").exists()


def test_other_tracing_under_mmdeploy_is_refused():
    model = shrunken.build(small("fcos", OURS)).eval()
    sample = DetDataSample(metainfo=dict(img_shape=(64, 64)))
    with RewriterContext(deploy_cfg()), pytest.raises(UserError, match="would lose"):
        torch.jit.trace(lambda image: model(image, [sample], "predict"), torch.zeros(1, 3, 64, 64))


@pytest.mark.slow
def test_stock_nms_is_left_to_mmdeploy(tmp_path):
    cfg = small("retinanet", Swap("ciou"))
    torch2onnx(cfg, shrunken.build(cfg), pictures(tmp_path)[1], tmp_path, deploy_cfg())
    assert b"NonMaxSuppression" in (tmp_path / "model.onnx").read_bytes()


def test_half_precision_is_refused_before_the_export(tmp_path):
    cfg, deploy = small("fcos", OURS), deploy_cfg()
    deploy.backend_config.precision = "fp16"
    with pytest.raises(UserError, match="remove precision"):
        torch2onnx(cfg, shrunken.build(cfg), pictures(tmp_path)[1], tmp_path, deploy)
    assert not (tmp_path / "model.onnx").exists()
