"""Check group selection: its exactness where the test suite has no case, and its cost.

    python scripts/check_groups.py [CHECK ...]

Each check prints its measurements. The exit status is 1 if any misses its target.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import numpyro.distributions as dist
from scipy import linalg, special, stats

import jspikeslab as jss

sys.path.append(str(Path(__file__).resolve().parents[1]))
from scripts.bench.workloads import WORKLOADS
from scripts.checks import MAX_COST_RATIO, MAX_Z_SCORE, measure_cost, run_checks
from tests.helpers.exact_posteriors import iterate_models
from tests.helpers.multimodal_data import make_masked_set
from tests.kernels.test_groups import simulate_groups


def compare_means(errors: np.ndarray, reference_error: np.ndarray | float = 0.0) -> bool:
    """Compare the mean of independent `errors`, (chain, quantity), with 0."""
    z_scores = errors.mean(0) / np.hypot(stats.sem(errors), reference_error)
    print(f"errors {errors.mean(0).round(4)}, z-scores {z_scores.round(1)}")
    return bool(np.abs(z_scores).max() < MAX_Z_SCORE)


def check_binomial() -> bool:
    """With a learned scale in float32, against quasi-Monte Carlo over all parameters."""
    X, labels, y = simulate_groups(40, [1, 3], [0.3, 0.5], seed=0)
    y, centered = y > np.median(y), X - X.mean(0)
    basis = np.hstack([linalg.orth(centered[:, labels == g]) for g in (0, 1)]) * len(y) ** 0.5
    uniforms, codes = stats.qmc.Sobol(8, rng=0).random(2**18), np.array([0, 1, 1, 1])
    scales, intercepts = stats.loguniform(0.2, 2).ppf(uniforms[:, :1]), 4 * uniforms[:, 1:2] - 2
    variances = 4 / stats.chi2(4).ppf(uniforms[:, 2:4]) / [1, 3]
    beta = scales * np.sqrt(variances[:, codes]) * stats.norm.ppf(uniforms[:, 4:])
    models = np.array(list(iterate_models(2)))
    predictors = (intercepts + beta * xi[codes] @ basis.T for xi in models)
    weights = special.softmax([special.log_expit((2 * y - 1) * eta).sum(1) for eta in predictors])
    prior = jss.SpikeSlab(jss.IIDBernoulli(2, 0.5), slab_scale=dist.LogUniform(0.2, 2.0))
    post = jss.fit(X, y, prior, family="binomial", groups=labels, num_samples=1500, dtype="float32")
    return compare_means(post.draws("xi").mean(1) - (weights.sum(1) @ models)[labels])


def check_missing_values() -> bool:
    """A g-prior does not depend on the basis, so a forced group equals its forced columns."""
    X, labels, y = simulate_groups(40, [3, 1], [1.0, 0.2], seed=0)
    X[np.random.default_rng(0).random(X.shape) < 0.15] = np.nan
    prior = jss.SpikeSlab(jss.IIDBernoulli(1, 0.5), slab=jss.GPrior(10.0))
    grouped, plain = (
        jss.fit(X, y, prior, always=labels == 0, groups=groups, num_samples=1000).draws("beta")
        for groups in (labels, None)
    )
    return compare_means(grouped.mean(1) - plain.mean((0, 1)), stats.sem(plain.mean(1)))


def check_hidden_mode() -> bool:
    """Two columns of different groups predict y only jointly."""
    found_count, labels = 0, np.arange(200) // 2
    for seed in range(6):
        X, y, pair = make_masked_set(100, 200, 2, seed)
        post = jss.fit(X, y, groups=labels)
        found_count += post.converged and post.pip[pair].min() > 0.9
    print(f"found the pair in {found_count} of 6 data sets")
    return found_count == 6


def check_cost() -> bool:
    """Compare with the selection of single columns, both under a Gaussian slab, on W1."""
    Xs, ys, sizes, _ = zip(*(WORKLOADS["W1"].load(seed) for seed in range(40, 43)), strict=True)
    columns = np.arange(200)
    layouts = {
        "single columns": columns,
        "one group of 11": np.maximum(columns, 10),
        "groups of 3": columns // 3,
    }

    def compute_pips(labels: np.ndarray, is_batched: bool, seed: int) -> np.ndarray:
        group_count = len(np.unique(labels))
        model = jss.IIDBernoulli(group_count, sizes[0] / group_count)
        prior = jss.SpikeSlab(model, slab=dist.Normal(0.0, 1.0))
        if is_batched:
            results = list(jss.fit_many(list(Xs), list(ys), prior, groups=labels, seed=seed))
        else:
            results = [
                jss.fit(*data, prior, groups=labels, seed=seed) for data in zip(Xs, ys, strict=True)
            ]
        return np.array([post.group_pip for post in results])

    ratios = []
    for is_batched in (False, True):
        costs = {}
        for name, labels in layouts.items():
            seconds, costs[name] = measure_cost(partial(compute_pips, labels, is_batched))
            ratios.append(costs[name] / costs["single columns"])
            interface = "fit_many" if is_batched else "fit"
            print(f"{interface}, {name}: {seconds:.2f} s, cost ratio {ratios[-1]:.2f}", flush=True)
    return max(ratios) <= MAX_COST_RATIO


CHECKS = {
    "binomial": check_binomial,
    "missing": check_missing_values,
    "hidden-mode": check_hidden_mode,
    "cost": check_cost,
}

if __name__ == "__main__":
    sys.exit(run_checks(CHECKS, __doc__))
