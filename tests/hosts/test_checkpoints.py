from pathlib import Path

import pytest

from ciou_plugin.hosts.checkpoints import classes_of_unnamed

OWN = ["person", "car", "motorcycle", "traffic light"]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ([], OWN),
        (["Traffic_Light", "car"], OWN),
        (["car", "motorbike", "person", "traffic light"], OWN),  # so that `motorbike` is refused by name
        (["person", "car", "motorbike", "traffic light"], None),  # the order vouches for the other spelling
        (["a", "b", "c", "d"], None),
        (["person", "helmet"], None),
    ],
)
def test_unnamed_labels_take_the_datas_order_only_where_no_name_speaks_against_it(given, expected):
    assert classes_of_unnamed(Path("bare.pth"), OWN, 4, given) == (expected or given)
