"""`fit_summary` with z-scores and an imperfect R. The posteriors are enumerated, so exact."""

from itertools import product

import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import multivariate_normal

import jspikeslab as jss
from jspikeslab.data import gram_factors
from jspikeslab.diagnostics.ld_model import NOMINAL_RIDGE
from tests.helpers.loci import make_ar1, negate, simulate_panel, simulate_z

N, P, SLAB_STD = 50_000, 12, 0.1
R, NAMES = make_ar1(P, 0.85), [f"rs{j}" for j in range(P)]
Z = simulate_z(R, {5: 9}, 0)


def make_prior(n, p):
    return jss.SpikeSlab(jss.IIDBernoulli(p, 0.1), slab=dist.Normal(0.0, SLAB_STD))


def fit(**arguments):
    return jss.fit_summary(**{"z": Z, "R": R, "n": N, "prior": make_prior} | arguments)


@pytest.mark.parametrize("fraction", [1.0, 0.7])
def test_posterior_matches_enumeration_of_the_documented_likelihood(fraction):
    p, sizes = 8, N * np.array([1, fraction] * 4)
    ld = make_ar1(p, 0.995)
    z = simulate_z(ld, {3: 9}, 0) + 0.4 * np.random.default_rng(1).normal(size=p)
    unit_variance = dist.InverseGamma(1e8, 1e8)
    prior = jss.SpikeSlab(
        jss.IIDBernoulli(p, 0.1), slab=dist.Normal(0.0, SLAB_STD), variance=unit_variance
    )
    post = fit(z=z, R=ld, n=sizes, reference_size=100, prior=prior)
    assert post.ld.ridge > 0.001 and post.ld.error > 0.1

    weights = 1 + (N / sizes - 1) / NOMINAL_RIDGE
    background = post.ld.background * ld / weights @ ld
    noise = (ld + post.ld.ridge * np.diag(weights) + background) / (N * (1 - post.ld.error))
    r, models = z / np.sqrt(z**2 + sizes - 2), np.array(list(product([0, 1], repeat=p)))
    log_weights = [
        multivariate_normal.logpdf(r, cov=noise + SLAB_STD**2 * ld * xi @ ld) - np.log(9) * sum(xi)
        for xi in models
    ]
    np.testing.assert_allclose(post.pip, softmax(log_weights) @ models, atol=1e-5)


def test_reference_size_prevents_false_signals_at_large_n():
    false_counts = np.zeros(2)
    for seed in range(5):
        z, panel = simulate_z(R, {5: 80}, seed), simulate_panel(R, 200, seed)
        for index, reference_size in enumerate([200, 10**6]):
            post = fit(z=z, R=panel, n=10**6, reference_size=reference_size)
            assert post.pip[5] > 0.5
            false_counts[index] += np.sum(np.delete(post.pip, 5) > 0.5)
    assert false_counts[0] == 0 and false_counts[1] >= 5


def test_flipped_allele_is_named_corrected_and_saved(tmp_path):
    with pytest.warns(UserWarning, match="'rs6' agree with R only when negated"):
        post = fit(z=negate(Z, [6]), names=NAMES)
    np.testing.assert_allclose(post.pip, fit().pip, atol=1e-9)
    assert np.sum(fit(z=negate(Z, [6]), reference_size=N).pip > 0.95) >= 3
    post.save(tmp_path / "fit.npz")
    loaded = jss.load(tmp_path / "fit.npz")
    assert loaded.ld == (0, 0, 0, ["rs6"], []) and "flipped alleles: rs6" in repr(loaded)


@pytest.mark.parametrize("reference_size", [None, N])
def test_variables_with_missing_values_are_named_and_left_out(reference_size):
    ld, z, n = pd.DataFrame(R, NAMES, NAMES), pd.Series(Z, NAMES), pd.Series(5e4, NAMES)
    ld.loc["rs2"] = ld["rs2"] = z["rs7"] = n["rs9"] = np.nan
    with pytest.warns(UserWarning, match="'rs2', 'rs7', 'rs9' have a missing value"):
        post = fit(z=z[::-1], R=ld, n=n.sample(P, random_state=0), reference_size=reference_size)
    retained = np.delete(np.arange(P), [2, 7, 9])
    expected = fit(z=Z[retained], R=R[np.ix_(retained, retained)], n=5e4)
    np.testing.assert_allclose(post.pip[retained], expected.pip, atol=1e-9)
    assert post.ld.missing == ["rs2", "rs7", "rs9"] and not post.pip[[2, 7, 9]].any()
    assert post.credible_sets()[0].names == ("rs5",)


def test_beta_hat_and_se_give_coefficients_in_the_units_of_the_data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 4)) * [1, 10, 0.1, 3]
    y = 7 * (X[:, 0] + 0.03 * X[:, 1] + rng.normal(size=200))
    Xc, yc = X - X.mean(0), y - y.mean()
    beta_hat = yc @ Xc / np.square(Xc).sum(0)
    se = np.sqrt(np.square(yc[:, None] - Xc * beta_hat).sum(0) / 198 / np.square(Xc).sum(0))
    labels = list("abcd")
    beta_hat, se = pd.Series(beta_hat, labels), pd.Series(se, labels)[::-1]
    post = fit(z=None, beta_hat=beta_hat, se=se, R=np.corrcoef(X.T), n=200)
    expected = jss.fit(X, y, make_prior)
    np.testing.assert_allclose([post.pip, post.coef], [expected.pip, expected.coef], atol=1e-8)
    assert post.sigma * y.std() == pytest.approx(expected.sigma) and post.names == labels


def test_batch_matches_single_fits_and_factorizes_once(monkeypatch):
    panel, sizes = simulate_panel(R, 300, 0), np.array([[N], [20_000], [N], [N]])
    panel[0, 1:] = panel[1:, 0] = -panel[0, 1:]  # a negative entry, so R is not tested for squares
    z = np.array([negate(simulate_z(R, {j: 5 * j}, j), [0]) for j in (2, 4, 6, 8)])
    expected = [fit(z=z[index], R=panel, n=sizes[index, 0]) for index in range(3)]
    z[3], calls, factorize = np.nan, [], gram_factors.compute_gram_factor
    monkeypatch.setattr(
        gram_factors, "compute_gram_factor", lambda *args: calls.append(1) or factorize(*args)
    )
    with pytest.warns(UserWarning, match=r"1 of 4 data sets failed \(indices 3\)"):
        batch = fit(z=pd.DataFrame(z, columns=NAMES), R=panel, n=sizes)
    assert len(calls) == 1 and isinstance(batch[3], jss.FailedFit)
    for name in ("pip", "coef", "sigma"):
        actual = getattr(batch, name)[:3]
        np.testing.assert_allclose(actual, [getattr(post, name) for post in expected], atol=1e-9)
    assert (batch[1].n, batch[1].names, batch[2].ld) == (20_000, NAMES, expected[2].ld)
