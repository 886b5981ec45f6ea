"""Conversion of user input to sets and parameters, and the keys of stored schemas and ranges."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from sbi_cfmtr import pack_sets
from sbi_cfmtr.data.parsing import parse_sets, parse_single_set, parse_theta
from sbi_cfmtr.data.schema import Schema
from sbi_cfmtr.data.sets import MAX_ROWS
from sbi_cfmtr.data.training_range import TrainingRange


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(10))
def test_all_input_forms_parse_to_equal_sets(seed):
    rng = np.random.default_rng(seed)
    column_count = int(rng.integers(1, 5))
    row_counts = [1, *rng.integers(2, 9, size=6)]
    arrays = [rng.normal(size=(row_count, column_count)) for row_count in row_counts]
    if column_count > 1:
        arrays[2][0, -1] = np.nan
    tensors = [torch.tensor(array, dtype=torch.float32) for array in arrays]
    padded = torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=torch.nan)
    lists = [array.tolist() for array in arrays]
    for form in (arrays, tuple(tensors), lists, padded, padded.numpy(), pack_sets(arrays)):
        assert_equal(parse_sets(form, column_count).to_padded().float(), padded)
    assert pack_sets(arrays).isfinite().all()
    assert_equal(parse_single_set(pack_sets(arrays)[2], column_count).rows, tensors[2])


def test_padding_is_removed_at_any_row_index():
    x = torch.tensor([[[torch.nan] * 2, [1, 2], [torch.nan] * 2, [3, 4]]])
    assert parse_sets(x).rows.tolist() == [[1, 2], [3, 4]]


def test_vectors_are_sets_of_one_row():
    assert parse_sets(torch.ones(5, 3)).row_counts.tolist() == [1] * 5
    assert parse_sets([np.ones(3)] * 5).row_counts.tolist() == [1] * 5
    assert parse_single_set(torch.ones(3), 3).rows.shape == (1, 3)


def test_flat_values_are_rows_of_one_column():
    assert parse_single_set([1.0, 2.0, 3.0], 1).rows.shape == (3, 1)
    assert parse_sets([np.ones(2), np.ones(4)]).row_counts.tolist() == [2, 4]


def test_negative_stride_array_is_parsed():
    assert parse_single_set(np.arange(4.0).reshape(2, 2)[::-1], 2).rows.tolist() == [[2, 3], [0, 1]]


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([torch.ones(2, 2), torch.ones(0, 2)], "Set 1 is empty"),
        ([torch.ones(2, 2), torch.ones(3, 3)], "Set 1 has rows of 3 columns, but 2"),
        ([[["a", "b"]]], "numbers"),
        (torch.ones(2, 2, 2, 2), "shape"),
        ([], "empty"),
        (torch.ones(1, MAX_ROWS + 1, 1), "limit"),
    ],
)
def test_malformed_sets_are_rejected(x, message):
    with pytest.raises(ValueError, match=message):
        parse_sets(x)


@pytest.mark.parametrize(
    ("layout", "names", "shape", "expected_shape"),
    [
        ("vector_or_batch", "ab", (2,), (1, 2)),
        ("vector_or_batch", "a", (3,), None),
        ("vector_or_batch", "ab", (3, 1, 2), None),
        ("batch", "a", (3,), (3, 1)),
        ("batch", "ab", (2,), None),
        ("flatten", "a", (3,), (3, 1)),
        ("flatten", "ab", (3, 4, 2), (12, 2)),
        ("flatten", "ab", (2, 4), None),
        ("any", "ab", (3, 4, 5), (3, 4, 5)),
    ],
)
def test_theta_layout_determines_accepted_shapes(layout, names, shape, expected_shape):
    if expected_shape is None:
        with pytest.raises(ValueError, match=rf"must be \(simulations, {len(names)}\)"):
            parse_theta(torch.zeros(shape), list(names), layout)
    else:
        assert parse_theta(torch.zeros(shape), list(names), layout).shape == expected_shape


def test_theta_dataframe_is_read_by_name_in_float64():
    theta = parse_theta(pd.DataFrame({"b": [0.1], "a": [0.2]}), ["a", "b"], "batch")
    assert theta.tolist() == [[0.2, 0.1]]


@pytest.mark.parametrize(
    ("value", "expected_header"),
    [
        (
            Schema(("a",), ("t", "dose"), ("y",), ("dose",), allow_missing=False, input_shape=(3,)),
            {
                "parameters": ["a"],
                "design": ["t", "dose"],
                "measured": ["y"],
                "constant": ["dose"],
                "allow_missing": False,
                "whole_shape": [3],
            },
        ),
        (
            TrainingRange((1, 8), (-1.0,), (2.0,), (0.5,), (True,)),
            {"rows": [1, 8], "low": [-1.0], "high": [2.0], "small": [0.5], "gaps": [True]},
        ),
    ],
)
def test_header_round_trips_with_stored_keys(value, expected_header):
    assert json.loads(json.dumps(value.to_header())) == expected_header
    assert type(value).from_header(expected_header) == value
