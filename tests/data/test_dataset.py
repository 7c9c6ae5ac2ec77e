"""Validation, encoding and standardisation of the inputs of a fit."""

import json
import subprocess
import sys
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.data.dataset import DatasetBuilder, prepare_dataset
from jspikeslab.data.schema import Schema
from jspikeslab.families.registry import get_family

N, P = 60, 5


@pytest.fixture
def X():
    return np.random.default_rng(0).normal(size=(N, P))


@pytest.fixture
def y(X):
    return 2 * X[:, 0] - X[:, 1] + np.random.default_rng(1).normal(size=N)


@pytest.fixture
def frame(X):
    return pd.DataFrame(
        {
            "age": X[:, 0],
            "site": np.resize(["north", "east", "south"], N),
            "smokes": X[:, 1] > 0,
            "visits": np.arange(N) % 7,
        }
    )


def copy_with_value(array, index, value):
    array = array.copy()
    array[index] = value
    return array


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 1000),
    n=st.integers(4, 40),
    p=st.integers(1, 40),
    exponent=st.integers(-200, 200),
    is_weighted=st.booleans(),
    has_missing=st.booleans(),
)
def test_moments_match_per_column_weighted_averages(seed, n, p, exponent, is_weighted, has_missing):
    rng = np.random.default_rng(seed)
    X = rng.normal(3.0, size=(n, p))
    if has_missing:
        X[2:][rng.random((n - 2, p)) < 0.2] = np.nan
    weights = rng.uniform(0.1, 5, n) if is_weighted else np.ones(n)
    dataset = prepare_dataset(
        X * 10.0**exponent, rng.normal(size=n), weights=weights if is_weighted else None
    )
    for j, column in enumerate(X.T):
        is_observed = ~np.isnan(column)
        mean = np.average(column[is_observed], weights=weights[is_observed])
        std = np.sqrt(np.average((column[is_observed] - mean) ** 2, weights=weights[is_observed]))
        assert dataset.center[j] / 10.0**exponent == pytest.approx(mean, rel=1e-10)
        assert dataset.scale[j] / 10.0**exponent == pytest.approx(std, rel=1e-9)
        assert dataset.incomplete[j] == (not is_observed.all())
        np.testing.assert_allclose(
            dataset.standardize_columns([j])[:, 0], (column - mean) / std, atol=1e-8
        )


def test_large_offset_does_not_lose_precision(X, y):
    shifted = X + 1e9
    dataset = prepare_dataset(shifted, y)
    assert not dataset.constant.any()
    np.testing.assert_allclose(dataset.scale, (shifted - 1e9).std(axis=0), rtol=1e-13)
    np.testing.assert_allclose(
        dataset.standardize_columns(), prepare_dataset(X, y).standardize_columns(), atol=1e-6
    )


def test_constant_columns_are_detected_at_the_precision_of_the_dtype(X, y):
    one_ulp = np.resize([np.float32(0.3), np.nextafter(np.float32(0.3), np.float32(1))], N)
    columns = {
        "sevens": np.full(N, 7),
        "zeros": np.zeros(N),
        "sum": np.resize([0.1 + 0.2, 0.3], N),
        "float32": one_ulp,
        "float64": one_ulp.astype(np.float64),
        "tiny": X[:, 0] * 1e-30,
        "one_level": ["a"] * N,
    }
    dataset = prepare_dataset(pd.DataFrame(columns), y)
    assert dataset.constant.tolist() == [True, True, True, True, False, False, True]
    assert (dataset.scale[dataset.constant] == 1).all()
    assert (dataset.standardize_columns(dataset.constant) == 0).all()
    assert dataset.y_eps == np.finfo(np.float32).eps


CONTAINERS = {
    "int8": lambda G: G.astype(np.int8),
    "bool": lambda G: G.astype(bool),
    "fortran": np.asfortranarray,
    "big-endian": lambda G: G.astype(">f8"),
    "float16": lambda G: G.astype(np.float16),
    "jax": jnp.asarray,
    "bfloat16": lambda G: jnp.asarray(G, dtype=jnp.bfloat16),
    "list": lambda G: G.tolist(),
    "object": lambda G: G.astype(object),
    "pandas": pd.DataFrame,
    "nullable": lambda G: pd.DataFrame(G).astype("Int8"),
    "boolean": lambda G: pd.DataFrame(G).astype("boolean"),
    "arrow": lambda G: pd.DataFrame(G).astype("int16[pyarrow]"),
    "digits": lambda G: pd.DataFrame(G).astype(str),
    "polars": lambda G: pl.DataFrame(G, orient="row"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_every_container_gives_the_float64_result(container, X, y):
    G = (X > 0).astype(np.float64)
    converted = CONTAINERS[container](G)
    dataset = prepare_dataset(converted, y[:, None])
    np.testing.assert_array_equal(
        dataset.standardize_columns(), prepare_dataset(G, y).standardize_columns()
    )
    np.testing.assert_array_equal(dataset.schema.encode(converted), G)
    np.testing.assert_array_equal(dataset.y, y)


@pytest.mark.parametrize(
    "column",
    [
        pd.DataFrame({"a": pd.array([1, None, 4], dtype="Int64")}),
        pd.DataFrame({"a": ["1", " ", "4"]}),
        pl.DataFrame({"a": [1, None, 4]}),
        np.ma.masked_equal([1, -9, 4], -9),
        [1, None, 4],
    ],
)
def test_missing_value_representations_become_nan(column):
    dataset = prepare_dataset(column, [0.0, 1.0, 3.0])
    np.testing.assert_array_equal(dataset.X[:, 0], [1, np.nan, 4])
    assert (dataset.center[0], dataset.scale[0], dataset.incomplete[0]) == (2.5, 1.5, True)


def test_int8_matrix_is_not_copied_or_converted():
    rng = np.random.default_rng(0)
    G = rng.integers(-128, 128, size=(1000, 20000), dtype=np.int8)
    tracemalloc.start()
    dataset = prepare_dataset(G, rng.normal(size=1000))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert dataset.X is G and peak_bytes < G.nbytes / 4
    np.testing.assert_allclose(dataset.scale[-300:], G[:, -300:].std(axis=0))


@pytest.mark.slow
def test_numpy_input_does_not_import_pandas():
    code = (
        "import sys; from jspikeslab.data.dataset import prepare_dataset;"
        "from jspikeslab.families.registry import get_family; family = get_family('binomial');"
        "prepare_dataset([[1], [2], [4]], [0, 1, 1], family=family).schema.encode([[3]]);"
        "assert 'pandas' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_rows_with_missing_response_or_zero_weight_are_dropped_and_counted(X, y):
    X = copy_with_value(X, (3, 0), np.inf)
    weights = copy_with_value(np.ones(N), 5, 0)
    dataset = prepare_dataset(X, copy_with_value(y, [3, 4], np.nan), weights=weights)
    expected = prepare_dataset(np.delete(X, [3, 4, 5], axis=0), np.delete(y, [3, 4, 5]))
    assert (dataset.rows_dropped, dataset.n, len(dataset.weights)) == (3, N - 3, N - 3)
    np.testing.assert_allclose(dataset.standardize_columns(), expected.standardize_columns())


def test_builder_reuses_moments_until_retained_rows_change(X, y):
    builder = DatasetBuilder(X, always=[1])
    with pytest.raises(ValueError, match="constant"):
        builder.build_dataset(np.ones(N))
    first, second = builder.build_dataset(y), builder.build_dataset(-y)
    assert first.scale is second.scale and (second.y == -y).all()
    np.testing.assert_allclose(
        builder.build_dataset(copy_with_value(y, 0, np.nan)).center, X[1:].mean(axis=0)
    )
    assert builder.build_dataset(y).n == N


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas])
def test_factors_become_dummies(convert_frame, frame, y):
    frame.loc[0, "site"] = None
    frame["grade"] = pd.Categorical(np.resize(["2", "1"], N))
    dataset = prepare_dataset(convert_frame(frame), y, always="site")
    assert dataset.schema.names == [
        *("age", "site[north]", "site[south]", "smokes", "visits", "grade[2]")
    ]
    np.testing.assert_array_equal(dataset.X[:4, 1:3], [[np.nan] * 2, [0, 0], [0, 1], [1, 0]])
    assert [indices.tolist() for indices in dataset.schema.factors] == [[1, 2], [5]]
    assert dataset.always.tolist() == [1, 2]


def test_reference_level_is_the_first_declared_level_that_occurs(y):
    order = ["none", "low", "mid", "high"]
    dose = ["none", *np.resize(order[1:], N - 1).tolist()]
    y = copy_with_value(y, 0, np.nan)
    for table in (
        pd.DataFrame({"dose": pd.Categorical(dose, categories=order)}),
        pl.DataFrame({"dose": pl.Series(dose, dtype=pl.Enum(order))}),
    ):
        assert prepare_dataset(table, y).schema.names == ["dose[mid]", "dose[high]"]


def test_new_data_are_encoded_like_the_training_frame(frame, y):
    frame["visits"] = frame["visits"].astype("category")
    dataset = prepare_dataset(frame, y)
    schema = Schema.from_dict(json.loads(json.dumps(dataset.schema.to_dict())))
    is_south = (frame["site"] == "south").to_numpy()
    new_frame = frame[is_south].iloc[:, ::-1].assign(extra="anything")
    new_frame["visits"] = new_frame["visits"].astype(float)
    for table in (new_frame, pl.from_pandas(new_frame), frame[is_south].to_numpy()):
        np.testing.assert_array_equal(schema.encode(table), dataset.X[is_south])
    np.testing.assert_array_equal(schema.encode(frame.iloc[4]), dataset.X[[4]])
    assert schema.encode(frame.iloc[:0]).shape == (0, dataset.p)


def test_vector_is_encoded_as_one_row_or_as_the_only_column():
    assert Schema.from_column_count(3).encode([1, 2, 3]).shape == (1, 3)
    assert Schema.from_column_count(1).encode([1, 2, 3]).shape == (3, 1)


def test_unlabelled_schema_matches_default_names_before_positions():
    assert Schema.from_column_count(2).encode({"x1": [1], "x0": [0]}).tolist() == [[0, 1]]
    assert Schema.from_column_count(2).encode({"b": [1], "a": [0]}).tolist() == [[1, 0]]


@pytest.mark.parametrize(
    ("modify_frame", "message"),
    [
        (lambda f: f.assign(site="west"), "'site' has the level 'west'"),
        (lambda f: f.drop(columns="age"), "lack 1 .* 'age'"),
        (lambda f: f.assign(age="old"), "'age' must be numeric, got 'old'"),
        (lambda f: f.assign(age=np.inf), "'age' of X is infinite in row 0"),
        (lambda f: pd.concat([f, f["age"]], axis=1), "More than one column is named 'age'"),
        (lambda f: np.zeros((2, 9)), "9 columns but the training data had 4"),
    ],
)
def test_invalid_new_data_raise_a_specific_error(modify_frame, message, frame, y):
    with pytest.raises(ValueError, match=message):
        prepare_dataset(frame, y).schema.encode(modify_frame(frame))


@pytest.mark.parametrize(
    ("response", "labels"),
    [
        ([1, 0, np.nan, 1], (0, 1)),
        ([1, -1, None, 1], (-1, 1)),
        (pd.array([True, False, None, True], dtype="boolean"), (False, True)),
        (["Yes", "No ", None, "Yes"], ("No", "Yes")),
        (pl.Series(["Yes", "No", None, "Yes"]), ("No", "Yes")),
        (pd.Categorical(["case", "well", None, "case"], ["well", "case"]), ("well", "case")),
    ],
)
def test_binomial_response_accepts_any_two_labels(response, labels):
    dataset = prepare_dataset(np.arange(4), response, family=get_family("binomial"))
    assert (
        dataset.y.tolist() == [1, 0, 1] and dataset.labels == labels and dataset.rows_dropped == 1
    )
    json.dumps(dataset.labels)


@pytest.mark.parametrize("always", [[2, 0, 2], ["x0", "x2"], {0, 2}, [True, False] * 2 + [False]])
def test_always_accepts_indices_names_or_a_mask(always, X, y):
    assert prepare_dataset(X, y, always=always).always.tolist() == [0, 2]


def add_column(X, values, name="new"):
    return pd.DataFrame(X).assign(**{name: values})


INVALID_CALLS = {
    "'x2' of X is infinite in row 7": lambda X, y: prepare_dataset(
        copy_with_value(X, (7, 2), -np.inf), copy_with_value(y, 0, np.nan)
    ),
    "y is infinite in row 9": lambda X, y: prepare_dataset(X, copy_with_value(y, 9, np.inf)),
    "'x1' of X has no observed value": lambda X, y: prepare_dataset(
        copy_with_value(X, (..., 1), np.nan), y
    ),
    "'new' of X has no observed value": lambda X, y: prepare_dataset(add_column(X, None), y),
    "60 rows but y has 59": lambda X, y: prepare_dataset(X, y[1:]),
    "pass X.T": lambda X, y: prepare_dataset(X.T, y),
    "y is constant": lambda X, y: prepare_dataset(X, np.resize([0.1 + 0.2, 0.3], N)),
    "no rows": lambda X, y: prepare_dataset(X[:0], y[:0]),
    "no columns": lambda X, y: prepare_dataset(X[:, :0], y),
    "0 usable rows": lambda X, y: prepare_dataset(X, y * np.nan),
    "Rescale it": lambda X, y: prepare_dataset(X, y * 1e200),
    r"y must have one value per row, got shape \(60, 5\)": lambda X, y: prepare_dataset(X, X),
    "at most 2 dimensions": lambda X, y: prepare_dataset(X[None], y),
    "differ in length": lambda X, y: prepare_dataset([[1, 2], [3]], [0, 1]),
    "complex128": lambda X, y: prepare_dataset(X + 1j, y),
    "toarray": lambda X, y: prepare_dataset(scipy.sparse.csr_array(X), y),
    "got str": lambda X, y: prepare_dataset("table.csv", y),
    "different orders": lambda X, y: prepare_dataset(pd.DataFrame(X), pd.Series(y).sort_values()),
    "use the binomial family": lambda X, y: prepare_dataset(X, np.where(y > 0, "a", "b")),
    "only one class": lambda X, y: prepare_dataset(X, ["a"] * N, family=get_family("binomial")),
    "3 classes": lambda X, y: prepare_dataset(X, np.arange(N) % 3, family=get_family("binomial")),
    "family must be one of .* got 'poisson'": lambda X, y: prepare_dataset(
        X, y, family=get_family("poisson")
    ),
    "require the Gaussian family": lambda X, y: prepare_dataset(
        X, y > 0, family=get_family("binomial"), weights=y**2
    ),
    "weights must be >= 0, got -1.0 in row 2": lambda X, y: prepare_dataset(
        X, y, weights=copy_with_value(y**2, 2, -1)
    ),
    "weights must be >= 0, got nan in row 2": lambda X, y: prepare_dataset(
        X, y, weights=copy_with_value(y**2, 2, np.nan)
    ),
    "weights has 3": lambda X, y: prepare_dataset(X, y, weights=[1, 2, 3]),
    "always must be .* got the entry 5": lambda X, y: prepare_dataset(X, y, always=[5]),
    "always must be .* got the entry 0.5": lambda X, y: prepare_dataset(X, y, always=[0.5]),
    "Did you mean 'new'": lambda X, y: prepare_dataset(add_column(X, y), y, always="New"),
    "'new' is constant": lambda X, y: prepare_dataset(add_column(X, 7), y, always=["new"]),
    "'new' is collinear": lambda X, y: prepare_dataset(
        add_column(X, X[:, 0] + X[:, 1] + 3), y, always=[0, 1, 5]
    ),
    "at most 2 columns for 3 rows, got 3": lambda X, y: prepare_dataset(
        X[:3], y[:3], always=[0, 1, 2]
    ),
    "'new' must be numeric, got 'n.d.' in row 59": lambda X, y: prepare_dataset(
        add_column(X, [1, 2] * 29 + [1, "n.d."]), y
    ),
    "'0,5' .* decimal point": lambda X, y: prepare_dataset(add_column(X, ["0,5", "1,5"] * 30), y),
    "'new' looks like an identifier": lambda X, y: prepare_dataset(
        add_column(X, [f"s{i}" for i in range(N)]), y
    ),
    "'patient_id' looks like an identifier": lambda X, y: prepare_dataset(
        add_column(X, range(N), "patient_id"), y
    ),
    "'new' has the unsupported dtype datetime64": lambda X, y: prepare_dataset(
        add_column(X, pd.date_range("2020", periods=N)), y
    ),
    "both 'Yes' and 'yes'": lambda X, y: prepare_dataset(
        add_column(X, ["Yes", "yes", "no"] * 20), y
    ),
    "'new' must contain scalars, got lists": lambda X, y: prepare_dataset(
        add_column(X, [[1]] * N), y
    ),
    "More than one column is named 'a'": lambda X, y: prepare_dataset(
        pd.DataFrame(X[:, :2], columns=["a", "a "]), y
    ),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises_a_specific_error(message, X, y):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message](X, y)
