"""Simulate regression data with known coefficients."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.array_types import AnyArray
from ..core.devices import get_platform
from ..core.validation import validate_integer
from . import generators
from .generators import Result
from .settings import make_inapplicable_error, resolve_settings

MAX_SEED = 2**64 - 1
RESPONSE_SETTINGS = (
    "dispersion",
    "trials",
    "censor_at",
    "max_offset",
    "cluster_size",
    "cluster_sd",
)


class Simulated(NamedTuple):
    """A data set and its true parameters: y = intercept + X_complete @ beta + sigma * noise.

    `X` is `X_complete` with NaN for the missing values. For a binomial response,
    intercept + X_complete @ beta is the log odds, and for a negative binomial one the log mean;
    sigma is then 1.
    """

    X: AnyArray
    y: AnyArray
    beta: AnyArray
    sigma: AnyArray | float
    intercept: AnyArray | float
    X_complete: AnyArray

    @property
    def support(self) -> np.ndarray:
        """The indices of the columns with a nonzero coefficient."""
        return np.flatnonzero(self.beta)


class Design:
    """A distribution over regression data sets.

    All settings are keywords. One that does not apply, such as `rho` for independent columns,
    raises ValueError.

    | Setting | Meaning, with the default in parentheses |
    |---|---|
    | `n`, `p` | The numbers of rows and columns. The columns are standard normal. |
    | `X` | A fixed matrix, instead of `n`, `p` and `correlation`. |
    | `correlation` | "independent" (default), "ar1", "equicorrelated" or "block". |
    | `rho`, `block_size` | The correlation parameter (0.5), and the columns per block (10). |
    | `s`, `signal` | The number (5) and magnitude (1) of the nonzero coefficients. |
    | `signal_unit` | "absolute" (default), or "threshold": `sigma * sqrt(2 log p / n)`. |
    | `pattern` | "constant" (default), "alternating", "random_sign", "ramp" or "decay". |
    | `placement` | "random" (default), "first" or "spread" (evenly spaced). |
    | `beta` | The leading coefficients, instead of the five settings `s` to `placement`. |
    | `family`, `intercept` | A family of `fit` ("gaussian"), and the intercept (0). |
    | `sigma` | The noise's standard deviation, or its scale for the family "student_t" (1). |
    | `noise`, `df` | "gaussian", "laplace", or "student_t" with `df` (3); by default as `family`. |
    | `dispersion` | The dispersion of a negative binomial response (5). |
    | `trials` | The number of trials in each row of a binomial response (none). |
    | `censor_at` | The value at which a Gaussian response is right-censored (none). |
    | `max_offset` | The offsets run evenly over the rows, from its negative to it (none). |
    | `cluster_size`, `cluster_sd` | The rows per cluster (none), and the sd of its intercept (1). |
    | `missing` | The missingness mechanism: "none" (default), "mcar", "mar" or "mnar". |
    | `missing_columns` | The number of leading columns with missing values (all). |
    | `missing_rate` | The expected fraction of missing values in those columns (0.2). |
    | `missing_strength` | The log odds of missingness per standard deviation of its cause (1). |

    With a fixed `X`, `signal` is the effect of one standard deviation of a column, and `intercept`
    applies at the column means. The "ramp" pattern increases from 1 to 4 times `signal`, and the
    k-th coefficient of "decay" is `signal` / k. The cause of missingness is the response for "mar"
    and the value itself for "mnar".

    Examples:
        >>> design = Design(n=50, p=8, beta=[3, 1.5, 0, 0, 2], correlation="ar1")
        >>> design.simulate(seed=0).support.tolist()
        [0, 1, 4]
    """

    def __init__(self, **settings: object) -> None:
        self.settings = resolve_settings(settings)
        for name in settings.keys() - self.settings.keys():
            raise make_inapplicable_error(name)
        self.n: int = self.settings["n"]
        self.p: int = self.settings["p"]
        if self.settings["X"] is not None and self.settings.get("s", 0) > len(
            self._nonconstant_columns
        ):
            raise ValueError(
                f"s must be at most the number of non-constant columns of X, "
                f"{len(self._nonconstant_columns)}, got {self.settings['s']}."
            )

    def __repr__(self) -> str:
        arguments = (
            f"{name}={value!r}"
            for name, value in self.settings.items()
            if name != "X" and value is not None
        )
        return f"Design({', '.join(arguments)})"

    def simulate(self, seed: int = 0) -> Simulated:
        """Draw one data set, as NumPy arrays. The same seed gives the same data."""
        data = self.draw(make_random_key(validate_integer("seed", seed, 0, MAX_SEED)))
        X = _to_numpy(data.X)
        X_complete = X if data.X is data.X_complete else _to_numpy(data.X_complete)
        y, beta = np.array(data.y, float), np.array(data.beta, float)
        return Simulated(X, y, beta, data.sigma, float(data.intercept), X_complete)

    def simulate_batch(self, seeds: Sequence[int]) -> Simulated:
        """Draw the data sets of `simulate` for many seeds, with a leading axis on every array.

        A fixed `X` has no leading axis unless it receives missing values. On an accelerator, a
        complete X stays on the device.

        Examples:
            >>> design = Design(n=50, p=8)
            >>> bool((design.simulate_batch([3, 4]).y[1] == design.simulate(4).y).all())
            True
        """
        X, y, beta, sigma, intercept, X_complete = self.draw(make_random_key(list(seeds)))
        if X is not X_complete or get_platform() == "cpu":
            X, X_complete = np.asarray(X), np.asarray(X_complete)
        y, beta = np.asarray(y, float), np.asarray(beta, float)
        sigma, intercept = (np.broadcast_to(value, len(y)) for value in (sigma, intercept))
        return Simulated(X, y, beta, sigma, intercept, X_complete)

    def get_row_inputs(self, y: AnyArray) -> dict[str, np.ndarray]:
        """Return the `offset`, `trials`, `censored` and `clusters` that a fit of `y` takes.

        Each has the shape of `y`, which may be a batch. Those that the design lacks are omitted.

        Examples:
            >>> design = Design(n=50, p=8, censor_at=1.0)
            >>> sorted(design.get_row_inputs(design.simulate().y))
            ['censored']
        """
        settings = self.settings
        rows = generators.make_row_inputs(self.n, settings["max_offset"], settings["cluster_size"])
        inputs = rows.to_dict()
        if (trials := settings.get("trials")) is not None:
            inputs["trials"] = np.array(trials)
        if (bound := settings.get("censor_at")) is not None:
            inputs["censored"] = np.asarray(y) >= np.float32(bound)
        return {name: np.broadcast_to(values, np.shape(y)) for name, values in inputs.items()}

    def draw(self, key: Array) -> Simulated:
        """Draw one data set on the device. Without `X` it works under `jit` and `vmap`."""
        covariate_key, beta_key, y_key, missing_key = _call_generator(generators.split_key, (key,))
        settings = self.settings
        X: AnyArray
        intercept: AnyArray | float
        if settings["X"] is None:
            X = self._draw_covariates(covariate_key)
            beta = self._draw_coefficients(beta_key)
            y, intercept = self._draw_response(y_key, X, beta), settings["intercept"]
        else:
            X = settings["X"]
            beta, y, intercept = self._draw_for_fixed_matrix(X, beta_key, y_key)
        observed = (
            X if settings["missing"] == "none" else self._add_missing_values(missing_key, X, y)
        )
        return Simulated(observed, y, beta, settings.get("sigma", 1.0), intercept, X)

    def _draw_covariates(self, key: Array) -> Array:
        rho = np.float32(self.settings.get("rho", 0.0))
        if self.settings["correlation"] == "ar1":
            return _call_generator(generators.draw_ar1_covariates, (key,), rho, n=self.n, p=self.p)
        block_size = self.settings.get("block_size", self.p)
        return _call_generator(
            generators.draw_block_covariates, (key,), rho, n=self.n, p=self.p, block_size=block_size
        )

    def _draw_coefficients(self, key: Array, candidate_count: int | None = None) -> AnyArray:
        settings = self.settings
        if settings["beta"] is not None:
            beta = np.pad(np.array(settings["beta"], float), (0, self.p - len(settings["beta"])))
            return np.tile(beta, (*_get_batch_shape(key), 1))
        signal = settings["signal"]
        if settings["signal_unit"] == "threshold":
            signal *= settings.get("sigma", 1.0) * math.sqrt(2 * math.log(self.p) / self.n)
        return _call_generator(
            generators.draw_coefficients,
            (key,),
            np.float32(signal),
            p=self.p if candidate_count is None else candidate_count,
            s=settings["s"],
            pattern=settings["pattern"],
            placement=settings["placement"],
        )

    def _draw_response(self, key: Array, X: AnyArray, beta: AnyArray) -> Array:
        settings = self.settings
        std, df = settings.get("sigma", 1.0), settings.get("df", 3.0)
        if settings["family"] == settings.get("noise") == "student_t":
            std *= math.sqrt(df / (df - 2))
        options = {name: settings.get(name) for name in RESPONSE_SETTINGS}
        return _call_generator(
            generators.draw_response,
            (key, X, beta.astype(np.float32)),
            np.float32(settings["intercept"]),
            np.float32(std),
            np.float32(df),
            family=settings["family"],
            noise=settings.get("noise", "gaussian"),
            **{name: value for name, value in options.items() if value is not None},
        )

    @cached_property
    def _nonconstant_columns(self) -> np.ndarray:
        X = np.asarray(self.settings["X"])
        return np.flatnonzero(X.min(axis=0) != X.max(axis=0))

    def _draw_for_fixed_matrix(
        self, X: np.ndarray, beta_key: Array, y_key: Array
    ) -> tuple[np.ndarray, Array, np.ndarray]:
        """Return beta, y and the intercept for a fixed `X`.

        Only the columns in the support are centred, in float64, so `X` is never copied.
        """
        batch_shape, is_drawn = _get_batch_shape(beta_key), self.settings["beta"] is None
        if is_drawn:
            beta = np.zeros((*batch_shape, self.p))
            beta[..., self._nonconstant_columns] = self._draw_coefficients(
                beta_key, len(self._nonconstant_columns)
            )
        else:
            beta = np.asarray(self._draw_coefficients(beta_key))
        support = np.nonzero(beta)
        shape = (*batch_shape, len(support[0]) // math.prod(batch_shape))
        columns = X.T[support[-1]].astype(float, order="C")
        center = columns.mean(axis=1)
        if is_drawn:
            beta[support] /= columns.std(axis=1)
        effects = ((columns - center[:, None]) * beta[support][:, None]).astype(np.float32)
        y = self._draw_response(y_key, effects.reshape(*shape, self.n).mT, np.ones(shape))
        shift = np.vecdot(center.reshape(shape), beta[support].reshape(shape))
        return beta, y, self.settings["intercept"] - shift

    def _add_missing_values(self, key: Array, X: AnyArray, y: Array) -> AnyArray:
        settings = self.settings
        has_fixed_matrix = settings["X"] is not None
        predictors = X
        if has_fixed_matrix:
            predictors = np.broadcast_to(
                (X - X.mean(axis=0)).astype(np.float32), (*y.shape, self.p)
            )
        mask = _call_generator(
            generators.draw_missing_mask,
            (key, predictors, y),
            np.float32(settings["missing_rate"]),
            np.float32(settings.get("missing_strength", 0.0)),
            mechanism=settings["missing"],
            column_count=settings["missing_columns"],
        )
        return np.where(mask, np.nan, X) if has_fixed_matrix else jnp.where(mask, np.nan, X)


def dataset(
    n: int | None = None, p: int | None = None, *, seed: int = 0, **rest: object
) -> Simulated:
    """Simulate one data set. The keywords are those of `Design`.

    Examples:
        >>> data = dataset(50, 8, s=2, signal=1.5, placement="spread", correlation="ar1")
        >>> data.X.shape, data.beta.tolist()
        ((50, 8), [1.5, 0.0, 0.0, 0.0, 1.5, 0.0, 0.0, 0.0])
    """
    sizes = {name: size for name, size in (("n", n), ("p", p)) if size is not None}
    return Design(**sizes, **rest).simulate(seed)


def make_random_key(seed: int | Sequence[int]) -> Array:
    """Return a key from all 64 bits of `seed`, or a batch of keys, independent of JAX's flags."""
    if isinstance(seed, list | tuple | range):
        key_data = np.array([_split_seed(entry) for entry in seed], np.uint32)
    else:
        key_data = np.array(_split_seed(seed), np.uint32)
    return jax.random.wrap_key_data(jax.device_put(key_data), impl="threefry2x32")


def _split_seed(seed: object) -> tuple[int, int]:
    """Return the high and low 32 bits of `seed`."""
    return divmod(validate_integer("seed", seed, 0, MAX_SEED), 2**32)


def _get_batch_shape(key: Array) -> tuple[int, ...]:
    return key.shape if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else key.shape[:-1]


def _call_generator(
    generator: Callable[..., Result],
    stacked: tuple[Array, *tuple[AnyArray, ...]],
    *shared: np.float32,
    **options: Hashable,
) -> Result:
    """Call `generator`, once per row of `stacked` if the key `stacked[0]` is a batch of keys."""
    if _get_batch_shape(stacked[0]):
        return generators.map_generator(stacked, shared, generator=generator, **options)
    return generator(*stacked, *shared, **options)


def _to_numpy(array: AnyArray) -> np.ndarray:
    """Copy a device array so that it is writable. Return a NumPy array without copying."""
    return array if isinstance(array, np.ndarray) else np.array(array)
