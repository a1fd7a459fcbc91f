import pytest
from hypothesis import given
from hypothesis import strategies as st

from ciou_plugin.data.categories import match_names
from tests.data.samples import read, sample


@pytest.mark.parametrize(
    ("names", "known", "expected"),
    [
        (["traffic_light", "TV", "pottedplant"], ["potted plant", "tv", "traffic light"], [2, 1, 0]),
        (["motorbike"], ["motorcycle"], [None]),
        (["a", "A"], ["A", "a"], [1, 0]),
        (["a_b"], ["a b", "AB"], [None]),
        (["a_b", "AB"], ["a b"], [None, None]),
        (["a", "A"], ["a"], [0, None]),
    ],
)
def test_spelling_does_not_matter_where_the_match_is_unique(names, known, expected):
    assert match_names(names, known) == expected


NAMES = st.lists(st.text("aAb_", min_size=1, max_size=3), unique=True, max_size=6)


@given(NAMES, NAMES)
def test_matching_pairs_names_one_to_one_and_alike_from_either_side(names, known):
    pairs = {(row, at) for row, at in enumerate(match_names(names, known)) if at is not None}
    assert pairs == {(at, row) for row, at in enumerate(match_names(known, names)) if at is not None}
    assert pairs >= {(row, known.index(name)) for row, name in enumerate(names) if name in known}


def test_a_models_classes_find_the_files_under_another_spelling(tmp_path):
    dataset = read(tmp_path, sample(), classes=["Écrou", "BOLT"])
    assert (dataset.classes, dataset.category_ids) == (("Écrou", "BOLT"), (2, 1))
