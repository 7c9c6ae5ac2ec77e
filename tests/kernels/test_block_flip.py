"""Geweke's test of the block flip: it must preserve the joint distribution of parameters and y."""

from dataclasses import replace

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import stats

import jspikeslab as jss
from jspikeslab.api.traced import build_raw_design
from jspikeslab.core.compilation import bounded_jit
from jspikeslab.kernels import model_builder
from jspikeslab.kernels.block_flip import flip_block
from jspikeslab.kernels.state import FlipBlocks, State

pytestmark = pytest.mark.slow

N, P, DRAW_COUNT, FLIP_COUNT, G = 9, 5, 20_000, 4, 3.0
PROBABILITIES = np.array([0.5, 0.3, 0.6, 0.4, 0.2])
SCALES = np.array([0.3, 0.5, 0.4, 0.6, 0.2])
BLOCKS = FlipBlocks(
    indices=np.array([[0, 1, 2, 3, 4], [1, 3, P, P, P], [0, 2, 4, P, P]], np.int32),
    is_in_best_mode=np.array([[1, 1, 0, 0, 0], [0] * 5, [1, 0, 0, 0, 0]], bool),
    cumulative_probability=np.array([0.5, 0.7, 1.0]),
    ridge=np.array([4.0, 1.0, 9.0, 2.0, 6.0]),
)
INVERSE_GAMMA = dist.InverseGamma(4.0, 3.0), stats.invgamma(4, scale=3)
CASES = {  # spike, slab and variance, in NumPyro and in SciPy; and `scale_by_sigma`
    "scale mixture": (
        None,
        (dist.Laplace(0.0, SCALES), stats.laplace(0, SCALES)),
        INVERSE_GAMMA,
        True,
    ),
    "g-prior": (None, (jss.GPrior(G), None), INVERSE_GAMMA, True),
    "generic, unscaled": (
        None,
        (dist.Logistic(0.2, 0.3), stats.logistic(0.2, 0.3)),
        (dist.LogNormal(0.5, 0.6), stats.lognorm(0.6, scale=np.exp(0.5))),
        False,
    ),
    "continuous spike": (
        (dist.Laplace(0.0, 0.1), stats.laplace(0, 0.1)),
        (dist.Laplace(0.0, 0.5), stats.laplace(0, 0.5)),
        INVERSE_GAMMA,
        True,
    ),
}


@bounded_jit
def run_flips(model, seeds, responses, states):
    def run_chain(seeds, response, state):
        design = replace(model.design, response=response)

        def apply_flip(state, seed):
            return flip_block(seed, state, design, model, jax.tree.map(jax.numpy.asarray, BLOCKS))

        return jax.lax.scan(apply_flip, state, seeds)[0]

    return jax.vmap(run_chain)(seeds, responses, states)


def draw_joint(rng, X, case):
    """Return exact draws of xi, beta, sigma^2 and the centred response."""
    spike, (_, slab), (_, variance), scale_by_sigma = case
    shape = DRAW_COUNT, P
    xi, sigma2 = rng.random(shape) < PROBABILITIES, variance.rvs(DRAW_COUNT, random_state=rng)
    if slab is None:
        gram = np.where(xi[:, None] & xi[..., None], X.T @ X, np.eye(P))
        cholesky_factors = np.linalg.cholesky(G * np.linalg.inv(gram))
        slab_values = np.einsum("dij,dj->di", cholesky_factors, rng.normal(size=shape))
    else:
        slab_values = slab.rvs(shape, random_state=rng)
    beta = np.where(xi, slab_values, 0 if spike is None else spike[1].rvs(shape, random_state=rng))
    beta *= np.sqrt(sigma2)[:, None] if scale_by_sigma else 1
    y = beta @ X.T + np.sqrt(sigma2)[:, None] * rng.normal(size=(DRAW_COUNT, N))
    return xi, beta, sigma2, y - y.mean(1, keepdims=True)


@pytest.mark.parametrize("name", CASES)
def test_flips_preserve_the_joint_distribution(name):
    rng, case = np.random.default_rng(0), CASES[name]
    X = stats.zscore(rng.normal(size=(N, P)) + rng.normal(size=(N, 1)))
    xi, beta, sigma2, y = draw_joint(rng, X, case)
    spike, slab, variance = (dist.Delta(0.0) if pair is None else pair[0] for pair in case[:3])
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(P, PROBABILITIES), spike, slab, variance, scale_by_sigma=case[3]
    )
    indices = np.where(xi, np.arange(P), P).astype(np.int32)
    with jax.enable_x64(True):
        design = build_raw_design(X.T, y[0], N - 1, np.ones(P))
        partition = model_builder.ColumnPartition(P, np.zeros(0, int), np.arange(P))
        model = model_builder.build_model(design, prior, partition, row_count=N, rounding_error=0.0)
        seeds = rng.integers(2**32, size=(DRAW_COUNT, FLIP_COUNT, 2), dtype=np.uint32)
        final = jax.device_get(run_flips(model, seeds, y, State(None, indices, beta, sigma2)))
    is_slot = final.active_indices[..., None] == np.arange(P)
    new_xi, new_beta = is_slot.any(1), final.beta
    if not model.kernel.stores_all_coefficients:
        new_beta = np.einsum("ds,dsj->dj", final.beta, is_slot)

    def compute_statistics(xi, beta, sigma2):
        log_rss = np.log(np.square(y - beta @ X.T).sum(1) / sigma2)
        statistics = xi, xi.sum(1), np.tanh(beta), np.tanh(beta**2), np.log(sigma2), log_rss
        return np.column_stack(statistics).astype(float)

    change = compute_statistics(new_xi, new_beta, final.sigma2) - compute_statistics(
        xi, beta, sigma2
    )
    assert (new_xi != xi).any(1).mean() > 0.15  # a kernel that never moves would pass the rest
    standard_error = change.std(0) / np.sqrt(DRAW_COUNT)
    np.testing.assert_array_less(np.abs(change.mean(0)), 4.5 * standard_error + 1e-12)
