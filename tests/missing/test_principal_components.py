"""The choice of the number of principal components."""

import numpy as np
import pytest

from jspikeslab.missing.principal_components import compute_leading_factors


@pytest.mark.parametrize("rank", range(6))
def test_cross_validation_recovers_rank(rank):
    rng = np.random.default_rng(rank)
    n, p = rng.integers(40, 200, 2)
    Z = rng.normal(size=(n, rank)) @ rng.normal(size=(rank, p)) + rng.normal(size=(n, p))
    assert rank <= len(compute_leading_factors(Z - Z.mean(axis=0)).loadings) <= rank + 1
