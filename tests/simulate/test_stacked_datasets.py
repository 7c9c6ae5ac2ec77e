"""Batched simulation against single data sets, and the stability of seeds between releases."""

import numpy as np
import pytest

import jspikeslab as jss
from tests.helpers.studies import GENOTYPES

pytestmark = pytest.mark.slow

DESIGNS = {
    "ar1": dict(n=40, p=12, s=3, correlation="ar1", missing="mar"),
    "given X": dict(X=GENOTYPES, s=3, noise="student_t"),
    "blocks": dict(n=33, p=70, correlation="block", family="binomial", pattern="random_sign"),
    "given X and beta": dict(X=GENOTYPES + 0.5, beta=[1, 0, 2], intercept=3.0, missing="mnar"),
    "no signal": dict(X=GENOTYPES, s=0),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_batch_equals_the_data_sets_of_its_seeds(name):
    design, seeds = jss.simulate.Design(**DESIGNS[name]), [3, 2**63 + 1, 0]
    batch = design.simulate_batch(seeds)
    for row, seed in enumerate(seeds):
        for stacked, expected in zip(batch, design.simulate(seed), strict=True):
            actual = stacked[row] if np.ndim(stacked) > np.ndim(expected) else stacked
            np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("name", "support", "first_responses", "missing_count"),
    [
        ("ar1", [0, 4, 11], [-3.078558, -3.561226], 102),
        ("given X", [0, 5, 8], [-1.909731, -2.851789], 0),
    ],
)
def test_study_seed_gives_the_data_of_the_first_release(
    name, support, first_responses, missing_count
):
    data = jss.Study(seed=2, replicates=9, data=DESIGNS[name]).simulate(0, 7)
    assert (data.support.tolist(), np.isnan(data.X).sum()) == (support, missing_count)
    np.testing.assert_allclose(data.y[:2], first_responses, rtol=1e-5)
