"""Dividing an export with one split into a training split and a validation split."""

import re
from itertools import compress
from pathlib import Path

import numpy as np
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components

from ciou_plugin.data.categories import listed
from ciou_plugin.data.dataset import Dataset, read_dataset
from ciou_plugin.data.formats import coco, format_of
from ciou_plugin.data.layout import annotation_files, holds_splits, name_within
from ciou_plugin.data.records import Source
from ciou_plugin.errors import UserError
from ciou_plugin.files import check_new_file
from ciou_plugin.progress import note

ROBOFLOW_COPY = re.compile(r"\.rf\.[0-9a-f]+(?=\.\w+$)")  # what sets augmented copies of one picture apart
DRAWS = 100


def split_dataset(
    export: Path, output: Path, *, images: Path | None, val_fraction: float, seed: int, group_pattern: str | None
) -> dict[Path, int]:
    """Write train.json and val.json into `output`, and return their numbers of images.

    They keep the export's ids and fields, and point at its image files, which are not copied.
    """
    if not 0 < val_fraction < 1:
        raise UserError(f"`val_fraction` is {val_fraction}: give a number between 0 and 1, such as 0.2.")
    targets = output / "train.json", output / "val.json"
    for target in targets:
        check_new_file("output", target, ".json")
    splits = annotation_files(export) if holds_splits(export) else {"all": [export]}
    files = [path for paths in splits.values() for path in paths]
    if len(files) > 1:
        names = listed([name_within(path, export) for path in files])
        raise UserError(f"{export} has several splits ({names}): name the one to divide.")
    source = Source(files[0], images, group_pattern=group_pattern)
    if format_of(source.annotations) is coco:
        dataset, contents = read_dataset(source), coco.decode(source.annotations, dict, coco.ANNOTATIONS)
    else:
        dataset = read_dataset(source, masks=None)
        contents = dataset.as_coco(dataset.image_ids, dataset.category_ids)
    in_val, annotations = _draw(dataset, val_fraction, seed), contents["annotations"]

    by_id = {record["id"]: record for record in contents["images"]}
    records = [by_id[id_] | {"file_name": file} for id_, file in zip(dataset.image_ids, dataset.files, strict=True)]
    positions = {id_: at for at, id_ in enumerate(dataset.image_ids)}
    owners = coco.look_up([record["image_id"] for record in annotations], positions)
    for target, chosen in zip(targets, (~in_val, in_val), strict=True):
        part = {"images": list(compress(records, chosen)), "annotations": list(compress(annotations, chosen[owners]))}
        coco.write(target, contents | part)
    return dict(zip(targets, np.bincount(in_val).tolist(), strict=True))


def _groups(dataset: Dataset) -> np.ndarray:
    """A number for each image, shared by a group and by copies of one picture: those must stay on one side."""
    by_bytes = [digest.hex() for digest in dataset.digests]
    by_name = [ROBOFLOW_COPY.sub("", file) for file in dataset.files]
    keys = np.unique([*by_bytes, *by_name, *map(str, dataset.groups)], return_inverse=True)[1].reshape(3, -1)
    ends = np.tile(keys[0], 2), keys[1:].ravel()
    links = coo_matrix((np.ones(len(ends[0])), ends), shape=(keys.max() + 1,) * 2)
    return connected_components(links, directed=False)[1][keys[0]]


def _draw(dataset: Dataset, val_fraction: float, seed: int) -> np.ndarray:
    """Which images validate: of some random draws, the first with every class on both sides and about the right size.

    Failing that, the one with the most classes on both sides, and of those the nearest in size.
    """
    groups, objects, random = _groups(dataset), dataset.objects, np.random.default_rng(seed)
    labels, image = objects.labels[~objects.crowd], objects.image[~objects.crowd]
    sizes, classes, wanted = np.bincount(groups), np.unique(labels), val_fraction * len(groups)

    def on_both_sides(in_val: np.ndarray) -> np.ndarray:
        return np.intersect1d(labels[in_val[image]], labels[~in_val[image]])

    def merit(in_val: np.ndarray) -> tuple[int, float]:
        return len(on_both_sides(in_val)), -abs(in_val.sum() - wanted)

    best = np.zeros(len(groups), bool)
    for _ in range(DRAWS if len(sizes) > 1 else 0):
        ranks = random.permutation(len(sizes))
        totals = np.cumsum(sizes[np.argsort(ranks)])[:-1]
        best = max(best, (ranks <= np.abs(totals - wanted).argmin())[groups], key=merit)
        if merit(best) >= (len(classes), -max(wanted / 10, 1)):
            return best
    if not len(on_both_sides(best)):
        raise UserError(
            f"No class of {dataset.path} is on two images that are not copies or of one group, such as one video: "
            "label more, or choose smaller groups with `group_by`."
        )
    if len(rare := np.setdiff1d(classes, on_both_sides(best))):
        note(f"The classes {listed([dataset.classes[label] for label in rare])} are too rare to be in both splits.")
    return best
