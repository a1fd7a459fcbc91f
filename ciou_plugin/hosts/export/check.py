"""Whether an exported model finds what its host finds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from hotcoco import mask as rle
from PIL import Image, ImageOps

from ciou_plugin.data.records import Detections
from ciou_plugin.data.shapes import draw_scene
from ciou_plugin.errors import UserError, as_user_error
from ciou_plugin.hosts.export import MOST_CANDIDATES, Agreement
from ciou_plugin.hosts.export.images import Preparation, size_of
from ciou_plugin.hosts.export.network import Network
from ciou_plugin.hosts.export.predictor import Letterbox, OnnxPredictor
from ciou_plugin.hosts.export.tracing import to_onnx
from ciou_plugin.hosts.predictor import Predictor
from ciou_plugin.progress import note, track

WHOLE_IMAGES = 3
PORTRAIT, LANDSCAPE = (301, 467), (1103, 517)  # two more sizes to check, as the user's images may all have one
# A pipeline that must round as it resizes moves scores by several percent, and tips boxes at a threshold. Of
# YOLOX-nano's detections, 92% then stay alike, and 25% do under another NMS.
TOLERANCE = 0.1  # of a score and of a mask's area. A corner may move a tenth of that of the box's longer side
LEAST_SHARE, LEAST_SHARE_OF_IMAGE, SPARE_BOXES = 0.85, 0.7, 2
# With fixed shapes the NMS sees only the best candidates, so the lowest scores are not compared.
CANDIDATES_A_DETECTION, SHARE_OF_BEST_SCORE, ENOUGH_SHARE = 2.5, 0.2, 0.9


def generated_images() -> np.ndarray:
    """For a user who names none. They get a grain, as boxes would tie on a flat colour."""
    random = np.random.default_rng(0)
    shapes = np.stack([np.asarray(draw_scene(random, size=256)[0]) for _ in range(WHOLE_IMAGES)])
    return (shapes + random.integers(-8, 9, shapes.shape)).clip(0, 255).astype(np.uint8)


def without_rounding(preparation: Preparation, pixels: np.ndarray, times: int = 1) -> np.ndarray:
    """The image at the size that the network sees, with each pixel repeated. Any resizing of that is exact."""
    if not preparation.sets_size:
        return pixels
    blank = torch.zeros(1, 3, *pixels.shape[:2])
    height, width = (preparation.resized(blank)[1] * size_of(blank)).round().int().tolist()
    return np.asarray(Image.fromarray(pixels).resize((width, height))).repeat(times, 0).repeat(times, 1)


def any_size(
    host: Predictor, network: Network, about: dict[str, Any], images: list[np.ndarray]
) -> tuple[bytes, Agreement]:
    """The file's contents, once they have passed the check. `about` is its metadata."""
    contents = to_onnx(network, about)
    checked = [without_rounding(network.preparation, each) for each in images]
    for pixels, size, times in (images[0], PORTRAIT, 1), (images[-1], LANDSCAPE, 2):
        part = ImageOps.fit(Image.fromarray(pixels), size)
        checked.append(without_rounding(network.preparation, np.asarray(part), times))
    found = OnnxPredictor(contents).predict(checked)
    return contents, compare(host.predict(checked), found, checked, about["score_threshold"])


def fixed_shape(
    host: Predictor, network: Network, about: dict[str, Any], images: list[np.ndarray], batch: int
) -> tuple[bytes, Agreement]:
    """The same for fixed shapes. It adds `candidates` to `about`. The host gets the very input that the file gets."""
    (width, height), cap, letterbox = about["input_size"], about["max_detections"], Letterbox(about)
    inputs = [torch.from_numpy(letterbox.fitted(pixels)).round() for pixels in images]
    checked = [each.permute(1, 2, 0).byte().numpy() for each in inputs[:WHOLE_IMAGES]]
    with as_user_error(f"The network fails at the `size` {width}x{height}", "try sides that are multiples of 32"):
        rights = [host.run([network.host_input(each)])[0] for each in inputs[:WHOLE_IMAGES]]
    floor = SHARE_OF_BEST_SCORE * max(float(right.scores.max(initial=0)) for right in rights)
    about["candidates"] = _enough_candidates(network, inputs, cap, floor)
    contents = to_onnx(network, about, (batch, 3, height, width))
    found = (_best(each, cap, floor) for each in OnnxPredictor(contents).predict(checked))
    threshold = round(max(floor, about["score_threshold"] or 0), 6)
    return contents, compare((_best(right, cap, floor) for right in rights), found, checked, threshold)


@torch.no_grad()
def _enough_candidates(network: Network, inputs: Sequence[torch.Tensor], cap: int, floor: float) -> int:
    """How many must enter the NMS for it to give, in each image, what it gives from all."""
    count = usual = min(int(CANDIDATES_A_DETECTION * cap), MOST_CANDIDATES)
    most_found = 0
    for image in track(inputs, "Counting candidates"):
        normalised = network.preparation.normalised(image[None])
        found = network.candidates(network.layers(normalised), normalised, size_of(image))
        order, exact = found.scores.argsort(descending=True), network.final(found)
        right, most_found = _best(exact, cap, floor), max(most_found, int((exact.scores > floor).sum()))
        while count < MOST_CANDIDATES:
            alike, boxes = _counts(right, _best(network.final(found.at(order[:count])), cap, floor))
            if alike + SPARE_BOXES >= ENOUGH_SHARE * boxes and alike >= LEAST_SHARE * boxes:
                break
            count = min(count * 3 // 2, MOST_CANDIDATES)
    if count > usual:
        note(f"{usual} candidates are too few for these images, so the NMS takes {count}.")
    if most_found > cap:
        note(f"An image has {most_found} detections, and the file returns its best {cap}: `max_dets` raises that.")
    return count


def _best(found: Any, cap: int, floor: float) -> Detections:
    count = min(cap, int((found.scores > floor).sum()))
    boxes, scores, labels = (np.asarray(column[:count]) for column in found[:3])
    return Detections(boxes, scores, labels)


def compare(
    rights: Iterable[Detections], founds: Iterable[Detections], images: Sequence[np.ndarray], threshold: float | None
) -> Agreement:
    """Raises UserError where the host's detections and the file's disagree."""
    boxes = alike = 0
    for image, right, found in track(zip(images, rights, founds, strict=True), "Checking", len(images)):
        same, count = _counts(right, found)
        if same + SPARE_BOXES < LEAST_SHARE_OF_IMAGE * count:
            raise _disagreement(same, count, f"an image of {image.shape[1]} x {image.shape[0]}")
        boxes, alike = boxes + count, alike + same
    if alike < LEAST_SHARE * boxes:
        raise _disagreement(alike, boxes, f"{len(images)} images")
    return Agreement(len(images), boxes, alike, threshold)


def _counts(right: Detections, found: Detections) -> tuple[int, int]:
    return count_alike(right, found), max(len(right.scores), len(found.scores))


def _disagreement(alike: int, boxes: int, place: str) -> UserError:
    return UserError(
        f"No file was written, as only {alike} of {boxes} detections in {place} were the same in ONNX Runtime and in "
        "the host: if a layer depends on the image's size, resize or pad to one size in the test pipeline, and if "
        "the scores all but tie, give a trained checkpoint and images with objects."
    )


def count_alike(right: Detections, found: Detections, tolerance: float = TOLERANCE) -> int:
    """How many detections have a partner of their own, with the same label, score, box and mask."""
    free = np.ones(len(found.scores), bool)
    for row, (box, score, label) in enumerate(zip(*right[:3], strict=True)):
        rows = np.flatnonzero(free & (found.labels == label) & (abs(found.scores - score) <= tolerance * score))
        sides, errors = box[2:] - box[:2], abs(found.boxes[rows] - box).max(1)
        if not len(rows) or not errors.min() <= tolerance * (0.1 * sides.max() + 2.5):
            continue
        partner = rows[errors.argmin()]
        if right.rles is None or sides.min() <= 0:  # a mask in an empty box has no meaning
            free[partner] = False
        elif found.rles is not None:
            free[partner] = not _same_mask(right.rles[row], found.rles[partner], tolerance)
    return int((~free).sum())


def _same_mask(first: dict[str, Any], second: dict[str, Any], tolerance: float) -> bool:
    if first["size"] != second["size"]:
        return False
    union, shared = (rle.area(rle.merge([first, second], intersect)) for intersect in (False, True))
    return union - shared <= 2 + tolerance * union
