"""Columns that are confounded with the `always` columns are reported as not identified."""

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from tests.helpers.synthetic_posteriors import simulate_regression

N = 120
X, y = simulate_regression(N, 3)
SITE = np.repeat(list("pqrs"), N // 4)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(site=SITE, treated=np.isin(SITE, ["p", "s"]))
WARNING_PATTERN = "'treated' is not identified: each is a linear combination of the always columns"


def make_enumerated_prior(n, p):
    return jss.SpikeSlab(jss.IIDBernoulli(p, 0.3), slab=dist.Normal(0.0, 1.0))


def fit_cross_products(frame, y, **options):
    dataset = prepare_dataset(frame, y)
    Z, y = pd.DataFrame(dataset.standardize_columns(), columns=dataset.schema.names), y - y.mean()
    options["always"] = ["site[q]", "site[r]", "site[s]"]
    return jss.fit_summary(Z.T @ Z, Z.T @ y, y @ y, N, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "fit", [jss.fit, fit_cross_products, lambda X, y, **options: jss.fit_many(X, [y], **options)[0]]
)
def test_treatment_nested_in_an_always_factor_is_not_identified(fit, tmp_path):
    with pytest.warns(UserWarning, match=WARNING_PATTERN):
        post = fit(FRAME, y + 5 * FRAME.treated, prior=make_enumerated_prior, always="site")
    post.save(tmp_path / "fit.npz")
    for result in (post, jss.load(tmp_path / "fit.npz")):
        assert result.summary().lower.isna().tolist() == [False] * 6 + [True]
        assert "Not identified, as linear combinations of the always columns: 'treated'" in repr(
            result
        )


def test_one_crossed_row_identifies_the_treatment():
    frame = FRAME.assign(treated=FRAME.treated ^ (np.arange(N) == N - 1))
    assert not len(prepare_dataset(frame, y, always="site").unidentified)
