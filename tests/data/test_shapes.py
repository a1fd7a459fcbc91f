import json

import numpy as np
from hotcoco import mask as rle
from PIL import Image

from ciou_plugin.data.fingerprints import fingerprint
from ciou_plugin.data.shapes import generate
from tests.data.samples import load


def generated(folder, **keywords):
    generate(folder, train=12, val=4, **keywords)
    return load(folder, masks=True)


def test_the_seed_fixes_the_data(tmp_path):
    first, again, other = (fingerprint(generated(tmp_path / f"{n}", seed=s)[0]) for n, s in enumerate((0, 0, 1)))
    assert first == again != other


def test_shapes_are_crowded_and_their_masks_cover_what_is_drawn(tmp_path):
    train, _ = generated(tmp_path, size=96)
    overlapping = 0
    for position, image in enumerate(train.images):
        rows = np.flatnonzero(train.objects.image == position)
        masks = rle.decode([json.loads(bytes(train.objects.masks[row])) for row in rows])
        drawn = np.asarray(Image.open(image.path)).max(axis=2) > 100
        assert np.array_equal(masks.sum(axis=2), drawn)
        boxes = train.objects.boxes[rows]
        overlapping += ((rle.iou(boxes, boxes, [0] * len(rows)) > 0).sum(axis=1) > 1).sum()
    assert overlapping > 0.6 * len(train.objects)
