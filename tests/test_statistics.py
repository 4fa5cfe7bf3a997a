"""Declared arrays, from a client's values to the server's sums."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from twopfl_flwr import statistics
from twopfl_flwr.statistics import Statistic

SHAPES = array_shapes(min_dims=0, max_dims=3)
VALUES = st.just(0) | st.floats(-1e6, 1e6)


@given(SHAPES.flatmap(lambda shape: st.lists(arrays(float, shape, elements=VALUES), min_size=1)))
def test_sums_survive_the_wire(sent):
    declared = {"x": Statistic(shape=sent[0].shape, limit=1e12, signed=True)}
    totals = statistics.zeros(declared)
    for array in sent:
        record = statistics.pack(statistics.checked({"x": array}, declared))
        statistics.add(totals, statistics.unpack(record, declared))
    assert np.array_equal(totals["x"], sum(sent))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"y": [1]}, "y was not declared"),
        ({"x": [1, 2, 3]}, r"shape \(3,\), not \(2,\)"),
        ({"x": [6, 5]}, "limit of 10"),
        ({"x": [np.nan, 0]}, "limit of 10"),
        ({"x": [-1, 0]}, "negative"),
    ],
)
def test_values_unlike_their_declaration_are_refused(values, message):
    with pytest.raises(ValueError, match=message):
        statistics.checked(values, {"x": Statistic(shape=(2,), limit=10)})
