import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from ciou_plugin.data.depth import extremes, find_range, to_8_bits

PICTURE = np.random.default_rng(0).integers(10, 240, (200, 200), np.uint8)


def alone(values, no_data=np.nan):
    return to_8_bits(values, find_range([extremes(values, no_data)]) or (0, 1), no_data)


def test_dim_and_bright_frames_share_one_range():
    frames = [PICTURE.astype(np.uint16) * gain for gain in (4, 16)]
    assert find_range(map(extremes, frames)) == (0, 4095)
    np.testing.assert_array_equal(to_8_bits(frames[0], (0, 4095)), PICTURE // 4)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("number", [np.uint16, np.int32, np.float32])
def test_a_cameras_bits_give_the_8_bit_picture_whatever_its_hot_pixels(bits, number):
    values = (PICTURE.astype(np.int32) << (bits - 8)).astype(number)
    values[0, :3] = 65535
    np.testing.assert_array_equal(alone(values)[1:], PICTURE[1:])


@pytest.mark.parametrize(
    "convert",
    [lambda a: 29_000 + 4 * a, lambda a: 8 * a - 1000, lambda a: 20 + a / 50, lambda a: a / 1e6, lambda a: a * 10**6],
    ids=["thermal", "signed", "degrees", "faint", "counts"],
)
def test_values_in_no_usual_range_are_stretched(convert):
    np.testing.assert_allclose(alone(convert(PICTURE.astype(np.int32))), (PICTURE - 10.0) * 255.5 / 229, atol=1.01)


def test_an_empty_frames_noise_is_not_blown_up():
    assert alone(PICTURE.astype(np.uint16) // 24 + 500).max() < 10


@pytest.mark.parametrize("gap", [np.nan, -9999.0, -np.inf])
def test_what_is_no_data_is_black_and_has_no_say(gap):
    values = (PICTURE / 255).astype(np.float32)
    values[:50] = gap
    seen = alone(values, -9999.0)
    assert not seen[:50].any() and (seen[50:] == PICTURE[50:]).all()


@pytest.mark.filterwarnings("error")
@given(st.sampled_from(["u2", "i2", "i4", "f4", "f8"]).flatmap(lambda number: arrays(number, (3, 4))))
def test_a_brighter_value_is_never_darker(values):
    finite = np.isfinite(values)
    assert (np.diff(alone(values)[finite][np.argsort(values[finite])].astype(int)) >= 0).all()
