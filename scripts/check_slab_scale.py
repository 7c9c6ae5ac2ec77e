"""Check a learned slab scale: its exactness where the test suite has no case, and its cost.

    python scripts/check_slab_scale.py [CHECK ...]

Each check prints its measurements. The exit status is 1 if any misses its target.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
from numpyro.diagnostics import effective_sample_size
from scipy import linalg, special, stats

import jspikeslab as jss
from jspikeslab.api.sample import Samples

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scripts.bench.library_sampler import PRIORS
from scripts.bench.workloads import WORKLOADS
from scripts.checks import MAX_COST_RATIO, MAX_Z_SCORE, SEED_COUNT, measure_cost, run_checks
from tests.helpers import exact_posteriors
from tests.helpers.multimodal_data import make_masked_set

LOG_UNIFORM, REFERENCE_LOG_UNIFORM = dist.LogUniform(0.05, 3.0), stats.loguniform(0.05, 3)


def compare_draws(result: jss.Posterior | Samples, pip: np.ndarray, log_slab_scale: float) -> bool:
    """Compare the chains' mean PIPs and log scale with their exact values."""
    pip_errors = np.asarray(result.draws("xi")).mean(1) - pip
    scale_errors = np.log(np.asarray(result.draws("slab_scale"))).mean(1) - log_slab_scale
    # With hundreds of PIPs, their sum is compared: the largest t statistic would be heavy-tailed.
    pip_errors = pip_errors if len(pip) < 10 else pip_errors.sum(1)
    errors = np.column_stack([pip_errors, scale_errors])
    z_scores = errors.mean(0) / stats.sem(errors)
    print(f"{result.kernel}: errors {errors.mean(0).round(4)}, z-scores {z_scores.round(1)}")
    return bool(np.abs(z_scores).max() < MAX_Z_SCORE)


def check_many_effects() -> bool:
    """With orthogonal columns and a known variance, the indicators are independent given tau."""
    n, probability, rng = 256, 0.8, np.random.default_rng(0)
    X = linalg.hadamard(n)[:, 1:].astype(float)
    y = X[:, :200] @ rng.normal(0, 0.5 / n**0.5, 200) + rng.normal(size=n)
    scales = np.geomspace(0.003, 1, 2000)[:, None]
    z = y @ X / n**0.5
    log_odds = stats.norm.logpdf(z, 0, np.sqrt(1 + n * scales**2)) - stats.norm.logpdf(z)
    log_odds += special.logit(probability)
    weights = special.softmax(np.logaddexp(0, log_odds).sum(1))
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(n - 1, probability),
        slab=dist.Normal(0.0, 1.0),
        variance=dist.Delta(1.0),
        slab_scale=dist.LogUniform(0.003, 1.0),
    )
    post = jss.fit(X, y, prior, num_samples=200)
    log_scales = np.log(post.draws("slab_scale"))
    efficiency = effective_sample_size(log_scales) / log_scales.size
    print(f"mean size {post.pip.sum():.0f}, effective draws of log tau per step {efficiency:.3f}")
    return compare_draws(post, weights @ special.expit(log_odds), weights @ np.log(scales[:, 0]))


def check_binomial() -> bool:
    """The reference is quasi-Monte Carlo over tau, the coefficients and the intercept."""
    X, y = exact_posteriors.make_data(50, 3, correlation=0.5, signal=0.8)
    y = y > np.median(y)
    uniforms = stats.qmc.Sobol(5, seed=0).random(2**17)
    scales, intercepts = REFERENCE_LOG_UNIFORM.ppf(uniforms[:, :1]), 4 * uniforms[:, 1:2] - 2
    beta = scales * stats.t(4).ppf(uniforms[:, 2:])
    models = np.array(list(exact_posteriors.iterate_models(3)))
    predictors = (intercepts + beta * xi @ stats.zscore(X).T for xi in models)
    weights = special.softmax([special.log_expit((2 * y - 1) * eta).sum(1) for eta in predictors])
    prior = jss.SpikeSlab(jss.IIDBernoulli(3, 0.5), slab_scale=LOG_UNIFORM)
    post = jss.fit(X, y, prior, family="binomial", num_samples=2000, dtype="float32")
    return compare_draws(post, weights.sum(1) @ models, weights.sum(0) @ np.log(scales[:, 0]))


def check_entry_points() -> bool:
    """Compare `fit_summary` and `sample` with numerical integration."""
    X, y = exact_posteriors.make_data(12, 3, correlation=0.6, signal=0.8)
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(3, 0.5), slab=dist.Normal(0.0, 1.0), slab_scale=LOG_UNIFORM
    )
    exact = exact_posteriors.integrate_posterior(
        X, y, lambda xi: 0, None, stats.norm(), None, slab_scale=REFERENCE_LOG_UNIFORM
    )
    X, y = X - X.mean(0), y - y.mean()
    results = (
        jss.fit_summary(X.T @ X, X.T @ y, y @ y, len(y), prior=prior, num_samples=1000),
        jss.sample(jax.random.key(0), X, y, prior, num_chains=16),
    )
    return all([compare_draws(result, exact.pip, exact.log_slab_scale) for result in results])


def check_hidden_mode() -> bool:
    """Only a pair with coefficients near 45 predicts y, and the hyperprior favours small scales."""
    prior = PRIORS["jspikeslab"](100, 200, 5, slab_scale=dist.LogUniform(1e-4, 100.0))
    problems = [make_masked_set(100, 200, 2, seed, gap=0.045) for seed in range(SEED_COUNT)]
    found_count = sum(jss.fit(X, y, prior).pip[pair].min() > 0.9 for X, y, pair in problems)
    print(f"found the pair in {found_count} of {SEED_COUNT} data sets")
    return found_count == SEED_COUNT


def check_cost() -> bool:
    """Compare with the fixed Gaussian slab on W1: 4 data sets in turn, and 16 in a batch."""
    Xs, ys, sizes, _ = zip(*(WORKLOADS["W1"].load(seed) for seed in range(40, 56)), strict=True)

    def fit_in_turn(prior: jss.SpikeSlab, seed: int) -> np.ndarray:
        return np.array([jss.fit(Xs[k], ys[k], prior, seed=seed).pip for k in range(4)])

    def fit_batch(prior: jss.SpikeSlab, seed: int) -> np.ndarray:
        return jss.fit_many(np.stack(Xs), np.stack(ys), prior, seed=seed).pip

    priors = [PRIORS[name](100, 200, sizes[0]) for name in ("jspikeslab", "jspikeslab-learned")]
    ratios = []
    for name, function in (("fit", fit_in_turn), ("fit_many", fit_batch)):
        fixed, learned = (measure_cost(partial(function, prior)) for prior in priors)
        ratios.append(learned[1] / fixed[1])
        print(f"{name}: {learned[0]:.2f} s against {fixed[0]:.2f} s, cost ratio {ratios[-1]:.2f}")
    return max(ratios) <= MAX_COST_RATIO


def check_gibbs_block() -> bool:
    """Compare a dependent prior with a fixed one at the same values, on W1 and without NUTS."""
    X, y, size, _ = WORKLOADS["W1"].load(40)
    p, sites = X.shape[1], {"scale": 1.0, "prob": size / X.shape[1]}

    def build_prior(sites: dict[str, float]) -> jss.SpikeSlab:
        model, slab = jss.IIDBernoulli(p, sites["prob"]), dist.Normal(0.0, sites["scale"])
        return jss.SpikeSlab(model, slab=slab, variance=dist.InverseGamma(2.0, 1.0))

    def measure_block(gibbs_fn: Callable[..., dict[str, jax.Array]]) -> np.ndarray:
        @jax.jit
        def compute_pips(seed: int) -> jax.Array:
            def step(value: jax.Array, inputs: tuple) -> tuple[jax.Array, jax.Array]:
                value = gibbs_fn(inputs[0], {"selection": value}, inputs[1])["selection"]
                return value, value[:p]

            keys = jax.random.split(jax.random.key(seed), 1000)
            # The sites are inputs of each step, so that the compiler cannot hoist the prior.
            ones = 1 + 1e-6 * jax.random.uniform(keys[0], keys.shape)
            inputs = keys, {name: value * ones for name, value in sites.items()}
            empty_model = jss.SpikeSlab.pack(np.zeros(p), np.zeros(p), 1.0)
            return jax.lax.scan(step, empty_model, inputs)[1][20:].mean(0)

        return measure_cost(lambda seed: np.asarray(compute_pips(seed)))

    fixed, dependent = (
        measure_block(jss.gibbs_block(prior, X, y)) for prior in (build_prior(sites), build_prior)
    )
    ratio = dependent[1] / fixed[1]
    print(f"1000 steps: {dependent[0]:.2f} s against {fixed[0]:.2f} s, cost ratio {ratio:.2f}")
    return max(dependent / fixed) <= MAX_COST_RATIO


CHECKS = {
    "many-effects": check_many_effects,
    "binomial": check_binomial,
    "entry-points": check_entry_points,
    "hidden-mode": check_hidden_mode,
    "cost": check_cost,
    "gibbs-block": check_gibbs_block,
}

if __name__ == "__main__":
    sys.exit(run_checks(CHECKS, __doc__))
