"""The swap move samples the exact distribution of the models that it can reach."""

from itertools import permutations

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from scipy import special, stats

import jspikeslab as jss
from jspikeslab.api.traced import build_traced_model
from jspikeslab.core.random_stream import RandomStream
from jspikeslab.families.augmentation import Draw
from jspikeslab.families.registry import get_family
from jspikeslab.kernels import chain, swap_move
from jspikeslab.kernels.state import ScreenedSet, Tuning

CHAIN_COUNT = 3000


@jax.enable_x64(True)
def test_swaps_match_enumeration():
    """Column 0 is forced, column 1 is not screened, and column 6 depends on columns 0 and 2."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20, 7))
    X[:, 6] = X[:, 0] + X[:, 2]
    Z, y = stats.zscore(X), 1.0 * (rng.random(20) < 0.5)
    probability, scale = np.linspace(0.2, 0.6, 6), np.array([1, 1, 0.4, 2, 0.6, 3, 1])
    prior = jss.SpikeSlab(jss.IIDBernoulli(6, probability), slab=dist.Normal(0.0, scale))
    model = build_traced_model(X, y, prior, get_family("binomial"), [0]).model
    signs, values = np.array([1.0, 1, -1, 1, -1, 1, -1]), np.array([0.2, 0.4, 0.3, -0.5])
    screened = ScreenedSet(jnp.array([4, 0, 2, 6, 5, 3], jnp.int32), *[None] * 4)
    zeros = jnp.zeros(7)
    tuning = Tuning(screened, zeros, zeros[0], jnp.asarray(signs), zeros[0], zeros[0])

    pairs, log_weights = list(permutations(range(2, 7), 2)), []
    for pair in pairs:
        columns = np.array([0, 1, *pair])
        beta = signs[columns] * values
        log_weight = special.log_expit((2 * y - 1) * (0.1 + Z[:, columns] @ beta)).sum()
        log_weight += stats.norm.logpdf(beta, 0, scale[columns]).sum()
        log_weight += special.logit(probability[columns[1:] - 1]).sum()
        log_weights.append(-np.inf if set(pair) == {2, 6} else log_weight)

    def run_chain(model, seeds):
        state = chain.init(model, jnp.array([0, 1, 3, 7, 5], jnp.int32))
        state = state._replace(beta=jnp.insert(values, 3, 0))

        def run_swaps(state, seed):
            stream = RandomStream(seed, swap_move.count_random_uint32(model, tuning), float)
            draw = Draw(state.active_indices, state.beta, state.sigma2, jnp.array(0.1))
            return swap_move.swap_columns(stream, state, draw, model.design, model, tuning)[0], None

        return jax.lax.scan(run_swaps, state, seeds)[0].active_indices

    seeds = rng.integers(2**32, size=(CHAIN_COUNT, 20, 2), dtype=np.uint32)
    indices = np.asarray(jax.jit(jax.vmap(run_chain, (None, 0)))(model, seeds))
    assert (indices[:, [0, 1, 3]] == [0, 1, 7]).all()
    counts = np.array([(indices[:, [2, 4]] == pair).all(1).sum() for pair in pairs])
    expected = CHAIN_COUNT * special.softmax(log_weights)
    assert counts[expected > 0].sum() == CHAIN_COUNT
    assert stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3
