"""Brackets on the minimum united eigenvalue for a batch of data sets, computed on the device.

One pass over X finds the pool of columns that lower the true model's smallest eigenvalue most. A
greedy search orders the pool, and the witness for any number of extra columns is a prefix of that
order. G is the Gram matrix, S the true model, and A the added columns.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Real

from ..core.compilation import bounded_jit
from ..core.devices import get_platform
from ..core.linalg import compute_min_eigenvalue, compute_pivots
from ..core.padding import round_up
from ..data.moments import Moments, standardize_matrix
from .bracket import EIGENVALUE_TOLERANCE
from .subset_search import DECREASE_FRACTIONS

MIN_POOL_SIZE = 256  # the lower bounds for several columns require that the pool has all of them
MAX_BATCH_SIZE = 512  # data sets whose Gram matrices an accelerator holds at a time
GREEDY_STEPS = 8
BISECTION_STEPS = 40
PIVOT_RIDGE, MIN_PIVOT = 1e-11, 1e-6  # for the rank test of a witness's added columns
BLOCK_CELL_COUNT = 2**18  # elements of X that are converted to float64 at a time
FLOAT32_ROUNDING_FACTOR = 1 + 2.0**-23


class _Spectrum(NamedTuple):
    """A model's eigenvalues, and each column's Gram entries in the basis of its eigenvectors."""

    eigenvalues: Float[Array, " k"]
    projections: Float[Array, "column k"]

    def compute_pivots(self, level: Float[Array, "..."]) -> Float[Array, "column ..."]:
        """Return pivots that are negative if the column adds an eigenvalue below `level`."""
        gaps = jnp.subtract.outer(self.eigenvalues, level)
        return 1 - level - self.projections**2 @ (1 / jnp.maximum(gaps, EIGENVALUE_TOLERANCE**2))


def bracket_united_eigenvalues(
    X: Real[Array, "*batch n p"],
    moments: Moments,
    support: Bool[np.ndarray, "batch p"],
    extra_counts: Float[np.ndarray, "batch count"],
) -> Float[np.ndarray, "count 2 batch"]:
    """Bracket the MUEV of each true model with each of its numbers of extra columns.

    The second axis of the result holds the lower and the upper bound. A count of NaN gives NaN.
    """
    (n, p), support_size = X.shape[-2:], support.sum(1, keepdims=True)
    candidate_count = (~support & ~np.asarray(moments.constant)).sum(1, keepdims=True)
    # Centred columns have rank n - 1 at most, so more of them cannot lower the minimum.
    counts = np.minimum(np.nan_to_num(extra_counts), np.minimum(candidate_count, n - 1))
    bounds = _bracket_batch(
        X,
        moments,
        support,
        counts.astype(np.int32),
        base_size=round_up(int(support_size.max()), 2, 8),
        added_sizes=tuple(min(round_up(max(int(count), 1), 2, 8), p) for count in counts.max(0)),
        # On a CPU, batched LAPACK calls can deadlock: see `core.linalg`.
        batch_size=None if get_platform() == "cpu" else min(len(support), MAX_BATCH_SIZE),
    )
    lower, upper = np.moveaxis(np.asarray(bounds), 1, 0)
    upper = np.where(upper > EIGENVALUE_TOLERANCE, upper, 0)
    lower = np.where(lower > EIGENVALUE_TOLERANCE, lower, 0)
    lower = np.where(upper - lower <= EIGENVALUE_TOLERANCE, upper, lower)
    return np.where(np.isnan(extra_counts), np.nan, [lower, upper]).transpose(2, 0, 1)


@bounded_jit
def _bracket_batch(
    X: Real[Array, "*batch n p"],
    moments: Moments,
    support: Bool[Array, "batch p"],
    counts: Int[Array, "batch count"],
    *,
    base_size: int,
    added_sizes: tuple[int, ...],
    batch_size: int | None,
) -> Float[Array, "batch 2 count"]:
    def bracket_row(row: tuple[Array | None, Moments, Array, Array]) -> Float[Array, "2 count"]:
        matrix = X if row[0] is None else row[0]
        return _bracket_dataset(matrix, *row[1:], base_size, added_sizes)

    rows = X if X.ndim == 3 else None, moments, support, counts
    return lax.map(bracket_row, rows, batch_size=batch_size)


def _bracket_dataset(
    X: Real[Array, "n p"],
    moments: Moments,
    support: Bool[Array, " p"],
    counts: Int[Array, " count"],
    base_size: int,
    added_sizes: tuple[int, ...],
) -> Float[Array, "2 count"]:
    n, p = X.shape

    def take_columns(indices: Int[Array, " k"]) -> Float[Array, "n k"]:
        """Return columns of norm 1. The padding index p gives a column of zeros."""
        clipped = jnp.minimum(indices, p - 1)
        Z = standardize_matrix(X[:, clipped].astype(float), *(x[clipped] for x in moments[:3]))
        return Z * (indices < p) / np.sqrt(n)

    base = jnp.flatnonzero(support, size=base_size, fill_value=p)
    is_candidate, Z_base = ~support & ~moments.constant, take_columns(base)
    eigenvalues, eigenvectors = jnp.linalg.eigh(Z_base.T @ Z_base + jnp.diag(base == p))
    block_size = min(max(BLOCK_CELL_COUNT // n, 1), p)
    blocks = jnp.arange(-(-p // block_size) * block_size).reshape(-1, block_size)
    base_rows = lax.map(lambda block: take_columns(block).T @ Z_base, blocks)
    spectrum = _Spectrum(eigenvalues, base_rows.reshape(-1, base_size)[:p] @ eigenvectors)
    one_column_minimum = _bisect_one_column_minimum(spectrum, is_candidate)

    scores = jnp.where(is_candidate, -spectrum.compute_pivots(one_column_minimum), -jnp.inf)
    _, pool = lax.top_k(scores.astype(jnp.float32), min(p, max(MIN_POOL_SIZE, *added_sizes)))
    columns = jnp.concatenate([base, jnp.where(is_candidate[pool], pool, p)])
    Z, is_valid = take_columns(columns), columns < p
    gram = Z.T @ Z
    order = _order_columns(gram, is_valid, base_size)

    def evaluate_witness(count: Int[Array, ""], added_size: int) -> Float[Array, ""]:
        indices = order[: base_size + added_size]
        is_counted = is_valid[indices] & (jnp.arange(len(indices)) < base_size + count)
        block = gram[indices][:, indices]
        return compute_min_eigenvalue(block, _mask_dependent_columns(block, is_counted, base_size))

    upper = jnp.stack(list(map(evaluate_witness, counts, added_sizes)))
    lower = jnp.select([counts == 0, counts == 1], [eigenvalues[0], one_column_minimum], 0)
    if len(pool) == p:
        pool_spectrum = spectrum._replace(projections=spectrum.projections[pool])
        added_gram, is_added = gram[base_size:, base_size:], is_valid[base_size:]
        lower = jnp.fmax(lower, _compute_schur_bounds(pool_spectrum, added_gram, is_added, counts))
        if p < n:  # by interlacing
            lower = jnp.fmax(lower, compute_min_eigenvalue(gram, is_valid))
    return jnp.stack([lower, upper])


def _bisect_one_column_minimum(
    spectrum: _Spectrum, is_candidate: Bool[Array, " p"]
) -> Float[Array, ""]:
    """Return the smallest eigenvalue of the model plus any one candidate, rounded down."""

    def halve_interval(step: Int[Array, ""], low: Float[Array, ""]) -> Float[Array, ""]:
        middle = low + spectrum.eigenvalues[0] * 0.5 ** (step + 1)
        return jnp.where((spectrum.compute_pivots(middle) > 0).all(where=is_candidate), middle, low)

    return lax.fori_loop(0, BISECTION_STEPS, halve_interval, jnp.zeros(()))


def _order_columns(
    gram: Float[Array, "k k"], is_valid: Bool[Array, " k"], base_size: int
) -> Int[Array, " k"]:
    """Return the base, the first column after it, greedy additions, and the rest by last score."""
    size = min(base_size + GREEDY_STEPS, len(gram))
    positions = jnp.arange(size)

    def score_columns(selected: Int[Array, " size"], count: Array | int) -> Float[Array, " k"]:
        rows = gram[selected]
        is_used = is_valid[selected] & (positions < count)
        is_used = _mask_dependent_columns(rows[:, selected], is_used, base_size)
        rows *= is_used[:, None]
        eigenvalues, eigenvectors = jnp.linalg.eigh(
            rows[:, selected] * is_used + jnp.diag(~is_used)
        )
        levels = eigenvalues[0] * (1 - DECREASE_FRACTIONS)
        pivots = _Spectrum(eigenvalues, rows.T @ eigenvectors).compute_pivots(levels)
        is_selected = jnp.zeros_like(is_valid).at[selected].max(positions < count)
        pivots = jnp.where((is_valid & ~is_selected)[:, None], pivots, jnp.inf)
        # As in `subset_search`, the score is the pivot at the lowest level that a column reaches.
        level_index = jnp.minimum((pivots.min(0) > 0).sum(), len(levels) - 1)
        return jnp.where(is_selected, jnp.nan, pivots[:, level_index])

    def add_column(
        position: Int[Array, ""], state: tuple[Array, Array]
    ) -> tuple[Int[Array, " size"], Float[Array, " k"]]:
        scores = score_columns(state[0], position)
        best = jnp.nanargmin(jnp.minimum(scores, jnp.finfo(scores.dtype).max))
        return state[0].at[position].set(best), scores

    state = positions, jnp.zeros(len(gram))
    selected, scores = lax.fori_loop(base_size + 1, size, add_column, state)
    return jnp.concatenate([selected, jnp.argsort(scores.at[selected].set(jnp.nan))[:-size]])


def _mask_dependent_columns(
    gram: Float[Array, "k k"], is_used: Bool[Array, " k"], base_size: int
) -> Bool[Array, " k"]:
    """Return `is_used` without the added columns that depend on earlier added columns."""
    pivots = compute_pivots(gram[base_size:, base_size:], PIVOT_RIDGE, is_used[base_size:])
    return is_used.at[base_size:].min(pivots > MIN_PIVOT)


def _compute_schur_bounds(
    spectrum: _Spectrum,
    gram: Float[Array, "p p"],
    is_candidate: Bool[Array, " p"],
    counts: Int[Array, " count"],
) -> Float[Array, " count"]:
    """Bound the eigenvalue from below for each number of added columns.

    Let a be the smallest eigenvalue of G_SS, c Gershgorin's bound on that of the Schur complement
    of G_SS, and w a bound on the squared norm of inv(G_SS) G_SA. For m < a, the Schur complement in
    G - m I is at least c - m - m w a / (a - m). The result is the smaller root of this expression.
    """
    (eigenvalues, projections), a = spectrum, spectrum.eigenvalues[0]
    regressions = projections / eigenvalues
    schur = gram - regressions @ projections.T
    is_pair = is_candidate & is_candidate[:, None] & ~jnp.eye(len(gram), dtype=bool)
    radii = _bound_largest_sums(jnp.where(is_pair, abs(schur), 0), jnp.maximum(counts - 1, 0))
    c = (jnp.diagonal(schur)[:, None] - radii).min(0, where=is_candidate[:, None], initial=1)
    w = _bound_largest_sums(jnp.where(is_candidate, (regressions**2).sum(1), 0), counts)
    b = a * (1 + w) + c
    bounds = 2 * a * c / (b + jnp.sqrt(b**2 - 4 * a * c))
    return jnp.where((c > 0) & (a > EIGENVALUE_TOLERANCE), bounds, 0)


def _bound_largest_sums(
    values: Float[Array, "*row p"], term_counts: Int[Array, " count"]
) -> Float[Array, "*row count"]:
    """Return upper bounds on the sums of the `term_counts` largest of the non-negative `values`."""
    size = min(GREEDY_STEPS, values.shape[-1])
    largest = lax.top_k(values.astype(jnp.float32), size)[0].astype(float) * FLOAT32_ROUNDING_FACTOR
    sums = largest @ (jnp.arange(size)[:, None] < term_counts).astype(float)
    return sums + largest[..., -1:] * jnp.maximum(term_counts - size, 0)
