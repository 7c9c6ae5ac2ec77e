"""The conditional distribution of missing factor levels."""

import numpy as np

from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.penalized import completion
from jspikeslab.penalized.completion import compute_completion, draw_importance_sample
from jspikeslab.penalized.model import Params
from jspikeslab.penalized.problem import build_problem


def test_sampled_levels_match_enumerated_levels(monkeypatch):
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((40, 10)) < 0.35)
    X[0] = np.nan
    dataset = prepare_dataset(X, rng.normal(size=40))
    problem = build_problem(dataset, np.arange(10), np.empty(0, int), mnar=False)
    parent_mask = problem.layout.parent_mask
    params = Params(0.15 * rng.normal(size=parent_mask.shape) * parent_mask, np.ones(11))

    def compute_first_row_mean(seed):
        sample = draw_importance_sample(problem, params, 64, seed)
        values, row_index, weight = compute_completion(problem, params, sample)
        return (weight * (row_index == 0)) @ values[:, 1:11]

    estimates = np.array([compute_first_row_mean(seed) for seed in range(100)])
    mcse = estimates.std(axis=0) / np.sqrt(len(estimates))
    monkeypatch.setattr(completion, "MAX_COMBINATIONS", 2**10)
    np.testing.assert_array_less(
        abs(estimates.mean(axis=0) - compute_first_row_mean(0)), 4.5 * mcse
    )
