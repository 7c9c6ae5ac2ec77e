"""Compare the Polya-Gamma sampler with the distribution's moments and series expansion."""

import jax
import numpy as np
import pytest
from scipy import stats

from jspikeslab.families.polya_gamma import draw_polya_gamma

pytestmark = pytest.mark.slow

DRAW_COUNT = 200_000
TILTS = (0.0, 1e-3, -1.0, 1.73, 1.75, 3.2, -9.0, 60.0, 3e3)
SEED = np.array([1, 2], np.uint32)


def compute_survival(omega, c):
    """Return P(PG(1, c) > omega) by the eigenfunction series, with 400 terms."""
    k = np.arange(400)[:, None] + 0.5
    rate = (np.pi * k) ** 2 / 2 + c**2 / 8
    terms = (-1.0) ** (k - 0.5) * np.pi * k / rate * np.exp(-4 * omega * rate)
    return np.cosh(c / 2) * terms.sum(axis=0)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_draws_match_exact_moments_and_quantiles(dtype):
    with jax.enable_x64(dtype == "float64"):
        draws = jax.jit(draw_polya_gamma)(SEED, np.repeat(np.array(TILTS, dtype), DRAW_COUNT))
    assert draws.dtype == dtype
    for c, omega in zip(TILTS, np.asarray(draws, float).reshape(-1, DRAW_COUNT), strict=True):
        z = max(abs(c), 1e-2) / 2
        mean = np.tanh(z) / (4 * z)
        variance = (np.tanh(z) - z * (1 - np.tanh(z) ** 2)) / (16 * z**3)
        for values, expected in ((omega, mean), ((omega - mean) ** 2, variance)):
            assert abs(values.mean() - expected) < 4.5 * values.std() / np.sqrt(DRAW_COUNT)

        ranks = np.array([5, 50, 2000, DRAW_COUNT // 3, DRAW_COUNT // 2])
        ranks = np.append(ranks, DRAW_COUNT - ranks)
        order_statistics = np.sort(omega)[ranks - 1]
        if abs(c) < 20:
            cdf = 1 - compute_survival(order_statistics, c)
        else:  # Brownian motion exits against its drift with probability exp(-|c|)
            cdf = stats.invgauss(2 / abs(c)).cdf(4 * order_statistics)
        p_values = stats.beta(ranks, DRAW_COUNT + 1 - ranks).cdf(cdf)
        assert np.all((p_values > 1e-5) & (p_values < 1 - 1e-5)), (c, p_values)


def test_batched_sampler_terminates_on_any_tilt_and_lowers_for_accelerators():
    seeds = np.stack([SEED, SEED + 1])
    tilts = np.array([[1e30, 0, np.inf, np.nan]] * 2, np.float32)
    draw_batch = jax.jit(jax.vmap(draw_polya_gamma))
    draws = np.asarray(draw_batch(seeds, tilts))
    np.testing.assert_allclose(draws[:, 0], 0.5e-30, rtol=1e-5)
    assert np.isnan(draws[:, 2:]).all()
    expected = [jax.jit(draw_polya_gamma)(seed, tilts[0]) for seed in seeds]
    np.testing.assert_allclose(draws, expected, rtol=1e-5)
    assert draws[0, 1] != draws[1, 1]  # the comparison above can tell the two seeds apart
    exported = jax.export.export(draw_batch, platforms=["cuda", "tpu"])(seeds, tilts)
    assert "callback" not in exported.mlir_module()
