"""Which images and classes another program's ids stand for.

The ground truth's boxes never decide it. Where the ids can be read in two ways, the user is asked.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count
from os.path import commonprefix

import numpy as np

from ciou_plugin.data.categories import listed, match_names
from ciou_plugin.data.dataset import Dataset
from ciou_plugin.data.faults import Faults
from ciou_plugin.data.formats.coco import Id, canonical, look_up
from ciou_plugin.data.formats.folders import without_suffix
from ciou_plugin.errors import UserError

LEFT_OUT = -2  # the label of a detection whose class is not scored. An unknown id is at -1
MEANINGS = {
    "ids": "the annotations' own",
    "names": "what the names say",
    "from-0": "labels from 0",
    "from-1": "labels from 1",
    "coco": "COCO's 91",
}
COCO_IDS = [id_ for id_ in range(1, 91) if id_ not in (12, 26, 29, 30, 45, 66, 68, 69, 71, 83)]


def find_images(dataset: Dataset, ids: list[Id], files: list[str], chosen: str | None, faults: Faults) -> np.ndarray:
    """Each detection's position among the images. `files` is empty unless every detection names its file."""
    readings = {
        "ids": look_up(ids, {id_: at for at, id_ in enumerate(dataset.image_ids)}),
        "names": find_by_name(dataset, files or ids),
    }
    if files and (readings["names"] >= 0).all():
        chosen = chosen or "names"
    elif files:
        readings["names"] = find_by_name(dataset, ids)
    image = _choose(readings, chosen, "image_ids", faults)
    faults.add_each(
        image < 0,
        lambda row: f"detection [{row}] has the image id {ids[row]!r}, which stands for no one image of {dataset.path}",
        "score the results against the split that they were made on",
    )
    return image


def find_classes(dataset: Dataset, ids: list[Id], names: list[str], chosen: str | None, faults: Faults) -> np.ndarray:
    """Each detection's label. `names` is empty unless every detection names its class."""
    own = {id_: label for label, id_ in enumerate(dataset.category_ids) if id_ is not None}
    labels_by_id = {record.id: LEFT_OUT for record in dataset.categories} | own
    by_id = look_up(ids, labels_by_id)
    # Roboflow and LabelMe list a category 0 that has no objects, and that no model has a label for.
    unused_zero = 0 in labels_by_id and labels_by_id[0] not in dataset.objects.labels
    order = [label for id_, label in own.items() if not (unused_zero and id_ == 0)]
    numbers = {"from-0": count(0), "from-1": count(1), "coco": COCO_IDS}
    readings = {"ids": by_id}
    # Another numbering is tried only if the user chose it, or if the ids could as well be in it.
    like_coco = list(own) == list(range(1, 81)) and dataset.classes[::79] == ("person", "toothbrush")
    doubts = {"from-0": unused_zero and 0 in ids, "coco": like_coco}
    for way, each in numbers.items():
        if way == chosen or (doubts.get(way) and not names):
            readings[way] = look_up(ids, dict(zip(each, order, strict=False)))
    if names:
        distinct = list(dict.fromkeys(names))
        found = zip(distinct, match_names(distinct, dataset.classes), strict=True)
        by_name = look_up(names, {name: LEFT_OUT if at is None else at for name, at in found})
        known = by_name >= 0
        if known.any() or chosen == "names":
            readings["names"] = by_name
            chosen = chosen or ("names" if (by_name != by_id)[known].any() else None)
    labels = _choose(readings, chosen, "category_ids", faults)
    faults.add_each(
        labels == -1,
        lambda row: f"detection [{row}] has the category id {ids[row]!r}, which {dataset.path} lacks",
        f"if the ids count the classes {listed([dataset.classes[label] for label in order])}, set `category_ids` to "
        'from-0, from-1 or coco, or else give each detection its "category_name"',
    )
    faults.add_each(
        labels == LEFT_OUT,
        lambda row: f"detection [{row}] has the class {(names or ids)[row]!r}, which {dataset.path} does not score",
        "it is left out",
        fatal=False,
    )
    return labels


def _choose(readings: dict[str, np.ndarray], chosen: str | None, option: str, faults: Faults) -> np.ndarray:
    """The reading that the user chose, or else the only one in which every id stands for something."""
    if chosen is not None and chosen not in readings:
        raise UserError(f"{faults.file} cannot be read with `{option}` set to {chosen!r}: see `ciou eval --help`.")
    possible = [chosen] if chosen else [way for way, found in readings.items() if (found != -1).all()]
    if not possible:
        return min(readings.values(), key=lambda found: (found == -1).sum())
    noun, found = option.replace("_", " "), readings[possible[0]]
    if any((readings[way] != found).any() for way in possible):
        meanings = " or ".join(MEANINGS[way] for way in possible)
        faults.add(f"the {noun} may be {meanings}", f"set `{option}` to {' or '.join(possible)}")
    elif (found != readings["ids"])[found >= 0].any():
        faults.add(f"the {noun} are not the annotations'", f"they are read as {MEANINGS[possible[0]]}", fatal=False)
    return found


def find_by_name(dataset: Dataset, names: Sequence[Id]) -> np.ndarray:
    """The position of the image that each path, name or stem stands for, or -1 where it is none or several."""
    paths = [_parts(file) for file in dataset.names]
    table: dict[Id, list[int]] = defaultdict(list)
    for position, (name, *_) in enumerate(paths):
        for key in {name, canonical(without_suffix(name))}:
            table[key].append(position)

    def find(name: Id) -> int:
        file, *folders = _parts(name)
        found = table.get(file) or table.get(canonical(file), [])
        if len(found) > 1:  # namesakes in several folders
            shared = [len(commonprefix([folders, paths[position][1:]])) for position in found]
            found = [position for position, depth in zip(found, shared, strict=True) if depth == max(shared)]
        return found[0] if len(found) == 1 else -1

    return look_up(names, {name: find(name) for name in set(names)})


def _parts(name: object) -> list[str]:
    """The file's name, then its folders from the innermost."""
    return str(name).replace("\\", "/").split("/")[::-1]
