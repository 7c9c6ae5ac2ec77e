"""Convert user input to a NumPy array, or to a pandas object if it has column names or text."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, TypeAlias, TypeGuard

import numpy as np

if TYPE_CHECKING:  # at run time, only input that needs these libraries imports them
    import pandas as pd
    import polars as pl

ArrayOrPandas: TypeAlias = "np.ndarray | pd.DataFrame | pd.Series"

FLOAT64_EPS = float(np.finfo(np.float64).eps)
MAX_LISTED_ITEMS = 5


def format_list(items: Iterable[object]) -> str:
    """Join the reprs of the first `MAX_LISTED_ITEMS` items for an error message.

    Examples:
        >>> format_list("abcdefg")
        "'a', 'b', 'c', 'd', 'e', ..."
    """
    reprs = [repr(item) for item in islice(items, MAX_LISTED_ITEMS + 1)]
    return ", ".join(reprs[:MAX_LISTED_ITEMS] + ["..."] * (len(reprs) > MAX_LISTED_ITEMS))


def is_library_instance(library: str, value: object, *class_names: str) -> bool:
    """Return whether `value` is an instance of a class of `library`, without importing it."""
    module = sys.modules.get(library)
    # A module that another thread is still importing may lack the class.
    return any(isinstance(value, getattr(module, class_name, ())) for class_name in class_names)


def is_pandas(value: object) -> TypeGuard[pd.DataFrame | pd.Series]:
    """Return whether `value` is a DataFrame or a Series, without importing pandas."""
    return is_library_instance("pandas", value, "DataFrame", "Series")


def get_rounding_error(dtype: np.dtype) -> float:
    """Return the relative rounding error of values of `dtype` after conversion to float64."""
    if dtype.kind in "biu" or dtype.itemsize >= 8:
        return FLOAT64_EPS
    if dtype.kind == "f":
        return float(np.finfo(dtype).eps)
    import jax.numpy as jnp  # NumPy's finfo does not support JAX's dtypes, such as bfloat16

    return float(jnp.finfo(dtype).eps)


def to_native_dtype(values: np.ndarray) -> np.ndarray:
    """Return `values` as native-endian integers, float32 or float64, copying only if necessary."""
    kind, itemsize = values.dtype.kind, values.dtype.itemsize
    if kind == "b":
        return values.view(np.int8)
    if kind in "iu":
        return values.astype(values.dtype.newbyteorder("="), copy=False)
    return values.astype(np.float32 if itemsize <= 4 else np.float64, copy=False)


def to_array_or_pandas(data: object, name: str) -> ArrayOrPandas:
    """Return a real ndarray, or a pandas object if `data` has column names, text or `None`."""
    if is_pandas(data):
        return data
    if is_library_instance("scipy.sparse", data, "sparray", "spmatrix"):
        raise TypeError(f"{name} must be dense, got a sparse matrix. Pass {name}.toarray().")
    if (
        isinstance(data, Mapping)
        or is_library_instance("polars", data, "DataFrame", "Series")
        or is_library_instance("pandas", data, "Categorical")
    ):
        return _to_pandas(data)
    if is_library_instance("numpy.ma", data, "MaskedArray"):
        data = np.where(np.ma.getmaskarray(np.asanyarray(data)), np.nan, np.asarray(data))
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must be rectangular, got rows that differ in length.") from error
    if values.ndim == 0:
        raise TypeError(f"{name} must be an array, a list or a table, got {type(data).__name__}.")
    if values.ndim > 2:
        raise ValueError(f"{name} must have at most 2 dimensions, got shape {values.shape}.")
    if values.dtype.names:
        return _to_pandas({field: values[field] for field in values.dtype.names})
    if values.dtype.kind in "OUT":
        return _to_pandas(np.asarray(data, dtype=object))
    if values.dtype.kind in "cmMS":
        raise TypeError(
            f"{name} has the unsupported dtype {values.dtype}. Convert it to real numbers."
        )
    return values


def _to_pandas(data: object) -> pd.DataFrame | pd.Series:
    """Convert a Polars object, a mapping of columns, a Categorical or an object array."""
    import pandas as pd

    if sys.modules.get("polars") is not None:
        import polars as pl

        if isinstance(data, pl.DataFrame):
            return pd.DataFrame({column.name: _convert_polars_column(column) for column in data})
        if isinstance(data, pl.Series):
            return pd.Series(_convert_polars_column(data), name=data.name or None)
    if isinstance(data, Mapping):
        return pd.DataFrame(dict(data))
    if isinstance(data, np.ndarray) and data.ndim == 2:
        return pd.DataFrame(data, columns=make_default_names(data.shape[1]))
    return pd.Series(data)


def _convert_polars_column(column: pl.Series) -> pd.Categorical | np.ndarray | list[object]:
    """Convert `column` through NumPy, because `Series.to_pandas` requires pyarrow."""
    import pandas as pd
    import polars as pl

    if isinstance(column.dtype, pl.Enum):
        return pd.Categorical(column.to_list(), categories=column.dtype.categories.to_list())
    if column.dtype == pl.Categorical:
        return pd.Categorical(column.to_list())
    return column.to_list() if column.dtype.is_nested() else column.to_numpy()


def make_default_names(column_count: int) -> list[str]:
    """Return x0, x1, ..., the names of the columns of an unlabelled matrix."""
    return [f"x{j}" for j in range(column_count)]


def check_finite(values: np.ndarray, name: str) -> None:
    """Raise ValueError if the vector `values` has an infinite entry. NaN is accepted as missing."""
    is_infinite = np.isinf(values)
    if is_infinite.any():
        raise ValueError(
            f"{name} is infinite in row {is_infinite.argmax()} (zero-based). "
            "Correct the value, or mark it as missing with NaN."
        )
