"""Compiled generators of the covariates, coefficients, response and missing-value mask.

Every draw specifies its dtype, so results do not depend on `jax_enable_x64`. Real-valued settings
are traced, so a grid over them compiles once.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax, random
from jaxtyping import Bool, Float, Num, PRNGKeyArray

from ..core.compilation import bounded_jit
from ..data.row_inputs import RowInputs
from ..families.registry import get_family

Result = TypeVar("Result")

FLOAT_DTYPE = jnp.float32
RAMP_MAX_RATIO = 4.0  # the ratio of the largest to the smallest signal of the "ramp" pattern
MISSING_LOG_ODDS_RANGE = 100.0
BISECTION_STEPS = 30

PATTERNS: dict[str, Callable[[Array, int], Array]] = {
    "constant": lambda key, s: jnp.ones(s, FLOAT_DTYPE),
    "alternating": lambda key, s: 1 - 2 * (jnp.arange(s, dtype=FLOAT_DTYPE) % 2),
    "random_sign": lambda key, s: jnp.where(random.uniform(key, (s,), FLOAT_DTYPE) < 0.5, -1, 1),
    "ramp": lambda key, s: jnp.linspace(1, RAMP_MAX_RATIO, s, dtype=FLOAT_DTYPE),
    "decay": lambda key, s: 1 / jnp.arange(1, s + 1, dtype=FLOAT_DTYPE),
}
PLACEMENTS: dict[str, Callable[[Array, int, int], Array]] = {
    "random": lambda key, p, s: lax.top_k(random.uniform(key, (p,), FLOAT_DTYPE), s)[1],
    "first": lambda key, p, s: jnp.arange(s),
    "spread": lambda key, p, s: jnp.array([k * p // s for k in range(s)], jnp.int32),
}
NOISE_DISTRIBUTIONS: dict[str, Callable[[Array, int, Array], Array]] = {  # each has variance 1
    "gaussian": lambda key, n, df: random.normal(key, (n,), FLOAT_DTYPE),
    "student_t": lambda key, n, df: random.t(key, df, (n,), FLOAT_DTYPE) * jnp.sqrt(1 - 2 / df),
    "laplace": lambda key, n, df: random.laplace(key, (n,), FLOAT_DTYPE) * 0.5**0.5,
}
# Compiler options change the rounding, and therefore the data set that a seed generates.
compile_generator = partial(bounded_jit, profile="xla")


@compile_generator
def map_generator(
    stacked: tuple[Array, ...],
    shared: tuple[Array, ...],
    *,
    generator: Callable[..., Result],
    **options: Hashable,
) -> Result:
    """Call `generator(*row, *shared, **options)` for each row of the arrays in `stacked`.

    Each row is bitwise equal to an unbatched call. Generators with floating-point sums, whose order
    `vmap` would change, therefore run sequentially.
    """

    def draw_row(row: tuple[Array, ...]) -> Result:
        return generator(*row, *shared, **options)

    return (
        lax.map(draw_row, stacked)
        if generator in (draw_response, draw_missing_mask)
        else jax.vmap(draw_row)(stacked)
    )


@compile_generator
def split_key(key: PRNGKeyArray) -> tuple[PRNGKeyArray, ...]:
    """Return the keys of the covariates, the coefficients, the response and the missing values."""
    return tuple(random.split(key, 4))


@compile_generator
def draw_ar1_covariates(
    key: PRNGKeyArray, rho: Float[Array, ""], *, n: int, p: int
) -> Float[Array, "n p"]:
    """Draw n rows of standard normals with correlation rho^|i - j|."""

    def step(
        previous: Float[Array, " n"], innovations: Float[Array, " n"]
    ) -> tuple[Float[Array, " n"], Float[Array, " n"]]:
        return rho * previous + jnp.sqrt(1 - rho**2) * innovations, previous

    innovations = random.normal(key, (p + 1, n), FLOAT_DTYPE)
    return lax.scan(step, innovations[0], innovations[1:])[1].T


@compile_generator
def draw_block_covariates(
    key: PRNGKeyArray, rho: Float[Array, ""], *, n: int, p: int, block_size: int
) -> Float[Array, "n p"]:
    """Draw n rows of standard normals with correlation rho within each block of columns."""
    block_count = -(-p // block_size)
    innovations = random.normal(key, (n, p + block_count), FLOAT_DTYPE)
    return (
        jnp.sqrt(1 - rho) * innovations[:, :p]
        + jnp.sqrt(rho) * innovations[:, p + jnp.arange(p) // block_size]
    )


@compile_generator
def draw_coefficients(
    key: PRNGKeyArray, signal: Float[Array, ""], *, p: int, s: int, pattern: str, placement: str
) -> Float[Array, " p"]:
    """Draw p coefficients, of which s are nonzero."""
    placement_key, pattern_key = random.split(key)
    values = signal * PATTERNS[pattern](pattern_key, s).astype(FLOAT_DTYPE)
    return jnp.zeros(p, FLOAT_DTYPE).at[PLACEMENTS[placement](placement_key, p, s)].set(values)


@compile_generator
def draw_response(
    key: PRNGKeyArray,
    X: Float[Array, "n p"],
    beta: Float[Array, " p"],
    intercept: Float[Array, ""],
    sigma: Float[Array, ""],
    df: Float[Array, ""],
    *,
    family: str,
    noise: str,
    censor_at: float | None = None,
    max_offset: float | None = None,
    cluster_size: int | None = None,
    cluster_sd: float = 0.0,
    **parameters: float,
) -> Float[Array, " n"]:
    """Draw y from `family` with `parameters`, given the linear predictor intercept + X @ beta."""
    eta, n = intercept + jnp.dot(X, beta, precision="highest"), len(X)
    rows = make_row_inputs(n, max_offset, cluster_size)
    if rows.offset is not None:
        eta += rows.offset.astype(FLOAT_DTYPE)
    if rows.clusters is not None:
        key, cluster_key = random.split(key)
        eta += cluster_sd * random.normal(cluster_key, (n,), FLOAT_DTYPE)[rows.clusters]
    y = (
        get_family(family)
        .bind(parameters)
        .draw_response(key, eta, lambda: sigma * NOISE_DISTRIBUTIONS[noise](key, n, df))
    )
    return y if censor_at is None else jnp.minimum(y, censor_at)


def make_row_inputs(
    n: int, max_offset: float | None, cluster_size: int | None
) -> RowInputs[np.ndarray]:
    """Return offsets that are evenly spaced over the rows, and clusters of consecutive rows."""
    return RowInputs(
        offset=None if max_offset is None else np.linspace(-max_offset, max_offset, n),
        clusters=None if cluster_size is None else np.arange(n) // cluster_size,
    )


@compile_generator
def draw_missing_mask(
    key: PRNGKeyArray,
    X: Num[Array, "n p"],
    y: Float[Array, " n"],
    rate: Float[Array, ""],
    strength: Float[Array, ""],
    *,
    mechanism: str,
    column_count: int,
) -> Bool[Array, "n p"]:
    """Draw a missing-value mask with expected fraction `rate` in the first `column_count` columns.

    The log odds that an entry is missing increase by `strength` per standard deviation of the
    row's response ("mar") or of the entry itself ("mnar").
    """
    n, p = X.shape
    probability = rate
    if mechanism != "mcar":
        predictor = y[:, None] if mechanism == "mar" else X[:, :column_count].astype(FLOAT_DTYPE)
        std = predictor.std(axis=0)
        log_odds = strength * (predictor - predictor.mean(axis=0)) / jnp.where(std > 0, std, 1)
        probability = jax.nn.sigmoid(log_odds + _solve_log_odds_offset(log_odds, rate))
    mask = random.uniform(key, (n, column_count), FLOAT_DTYPE) < probability
    return jnp.pad(mask, ((0, 0), (0, p - column_count)))


def _solve_log_odds_offset(
    log_odds: Float[Array, "n k"], rate: Float[Array, ""]
) -> Float[Array, ""]:
    """Solve mean(sigmoid(log_odds + offset)) = rate for the offset, by bisection."""

    def bisect(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        offset, step = state
        is_below_rate = jax.nn.sigmoid(log_odds + offset).mean() < rate
        return offset + jnp.where(is_below_rate, step, -step), step / 2

    max_offset = MISSING_LOG_ODDS_RANGE + jnp.abs(log_odds).max()
    return lax.fori_loop(0, BISECTION_STEPS, bisect, (jnp.zeros((), FLOAT_DTYPE), max_offset / 2))[
        0
    ]
