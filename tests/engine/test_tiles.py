"""Tiles, with a predictor that finds each patch of one grey level exactly, as far as its view shows it."""

import numpy as np
import pytest
from hotcoco import mask as rle

from ciou_plugin.data.records import Detections
from ciou_plugin.engine.tiles import predict_in_tiles
from ciou_plugin.hosts.predictor import Predictor


def predictor_with(predict, class_agnostic=False):
    predictor = Predictor()
    predictor.predict, predictor.class_agnostic = predict, class_agnostic
    return predictor


def finder(largest_view):
    def find(pixels):
        levels = np.unique(pixels)[1:] if max(pixels.shape) <= largest_view else []
        masks = [np.asfortranarray(pixels[..., 0] == level, np.uint8) for level in levels]
        boxes = [[*np.argwhere(mask.T).min(0), *np.argwhere(mask.T).max(0) + 1] for mask in masks]
        scores = np.random.default_rng(pixels.sum()).uniform(0.5, 1, len(masks))
        return Detections(np.reshape(boxes, (-1, 4)), scores, np.zeros(len(masks), int), list(map(rle.encode, masks)))

    return predictor_with(lambda views: map(find, views))


@pytest.mark.parametrize("sees_whole_image", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_each_object_is_found_once_and_whole_wherever_the_borders_cut_it(seed, sees_whole_image):
    random, pixels = np.random.default_rng(seed), np.zeros((300, 450, 3), np.uint8)
    for level, (row, column) in enumerate(np.ndindex(2, 3), start=1):
        top, left, height, width = *random.integers(1, 20, 2), *random.integers(5, 130, 2)
        pixels[150 * row + top :][:height, 150 * column + left :][:, :width] = level
    [found] = predict_in_tiles(finder(450 if sees_whole_image else 100), [pixels], 100)
    [right] = finder(450).predict([pixels])
    order, right_order = (np.lexsort(each.boxes.round().T) for each in (found, right))
    assert found.boxes[order] == pytest.approx(right.boxes[right_order])
    assert (found.masks[order] == right.masks[right_order]).all()
    assert (np.diff(found.scores) <= 0).all()


@pytest.mark.parametrize("shape", [(40, 50), (40, 500), (101, 100)])
def test_an_empty_image_of_any_shape_gives_no_detections(shape):
    [found] = predict_in_tiles(finder(500), [np.zeros((*shape, 3), np.uint8)], 100)
    assert found.boxes.shape == (0, 4) and found.rles == []


@pytest.mark.parametrize(("class_agnostic", "count"), [(False, 3), (True, 1)])
def test_views_that_disagree_on_the_class_are_joined_only_under_an_nms_across_classes(class_agnostic, count):
    pixels = np.zeros((100, 150, 3), np.uint8)
    pixels[40:50, 70:80] = 1

    def predict(views):
        return [each._replace(labels=each.labels + at) for at, each in enumerate(finder(150).predict(views))]

    [found] = predict_in_tiles(predictor_with(predict, class_agnostic), [pixels], 100)
    assert len(found.scores) == count
