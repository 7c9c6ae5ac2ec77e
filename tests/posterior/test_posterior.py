"""The methods of `Posterior`, on synthetic draws."""

import pickle
import subprocess
import sys
import tracemalloc
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

from jspikeslab.core import blocks
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.families.registry import get_family
from jspikeslab.posterior.draws import Draws
from jspikeslab.posterior.prediction import MAX_INTERVAL_DRAWS, compute_mixture_quantile
from jspikeslab.posterior.result import Posterior
from jspikeslab.posterior.selection import select_fdr_model
from tests.helpers.synthetic_posteriors import (
    build_posterior,
    sample_exact_posterior,
    simulate_regression,
)

X, y = simulate_regression()
XI = np.random.default_rng(0).random((400, 6)) < [1, 0.7, 0.3, 0.04, 0.01, 0]
KINDS = ["sparse", "dense", "binomial", "weighted"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """Reduce the block size, so that small inputs span several blocks."""
    monkeypatch.setattr(blocks, "BLOCK_ELEMENTS", 1000)
    yield
    plt.close("all")


def make_posterior(kind, X=X, **overrides):
    """Return a posterior with the indicators XI, and its (draws, p) coefficients."""
    rng = np.random.default_rng(3)
    beta = rng.normal(size=XI.shape) * np.where(XI, 1, 0.05 * (kind == "dense"))
    if kind == "binomial":
        dataset = prepare_dataset(X, np.where(y > 3, "ill", "well"), family=get_family("binomial"))
    else:
        dataset = prepare_dataset(
            X, y, weights=rng.gamma(2, size=60) if kind == "weighted" else None
        )
    return build_posterior(dataset, XI, beta, dense=kind == "dense", **overrides), beta


def compute_linear_predictors(post, beta, rows):
    return post.draws("intercept").reshape(-1, 1) + beta @ rows.T


@pytest.mark.parametrize("kind", KINDS)
def test_draws_intervals_and_models_match_dense_draws(kind):
    post, beta = make_posterior(kind)
    np.testing.assert_array_equal(post.draws("xi"), XI.reshape(4, 100, 6))
    np.testing.assert_array_equal(post.draws("beta"), beta.reshape(4, 100, 6))
    np.testing.assert_array_equal(post.draws("size").ravel(), XI.sum(axis=1))
    np.testing.assert_array_equal(post.draws("beta", ["x2", 0, -1])[0], beta[:100, [2, 0, 5]])
    np.testing.assert_array_equal(post.draws("xi", post.pip > 0.5)[0], XI[:100, :2])
    for level in (0.5, 0.95):
        table = post.summary(level)
        lower = np.quantile(beta, (1 - level) / 2, axis=0, method="lower")
        upper = np.quantile(beta, (1 + level) / 2, axis=0, method="higher")
        np.testing.assert_array_equal(table[["lower", "upper"]].T, [lower, upper])
    assert table.credible_set.to_dict() == {f"x{j}": int(j == 0) for j in range(6)}
    counts = Counter(tuple(np.flatnonzero(row)) for row in XI)
    models = post.top_models(1000)
    assert dict(zip(models.variables, np.rint(models.probability * 400), strict=True)) == counts
    assert models.probability.is_monotonic_decreasing
    assert len(post.top_models(2)) == 2
    assert tuple(post.select("map")) == counts.most_common(1)[0][0]


def test_median_model_can_differ_from_map_model():
    xi = np.repeat([[1, 0, 0], [0, 1, 0], [0, 1, 1]], [40, 30, 30], axis=0).astype(bool)
    post = build_posterior(prepare_dataset(X[:, :3], y), xi)
    assert post.select().tolist() == [1]
    assert post.select("map").tolist() == [0]
    assert post.select("fdr").tolist() == []


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 16), min_size=1, max_size=12), st.floats(0.01, 0.6))
def test_fdr_selects_largest_admissible_upper_set(sixteenths, fdr):
    pip = np.array(sixteenths) / 16
    candidates = [np.flatnonzero(pip >= level) for level in pip if level > 0]
    admissible = [
        model.tolist() for model in candidates if np.sum(1 - pip[model]) <= fdr * len(model)
    ]
    assert select_fdr_model(pip, fdr).tolist() == max(admissible, key=len, default=[])


@pytest.mark.parametrize("kind", KINDS)
def test_predictions_average_over_draws(kind):
    post, beta = make_posterior(kind)
    eta = compute_linear_predictors(post, beta, X)
    expected = special.expit(eta) if kind == "binomial" else eta
    np.testing.assert_allclose(post.predict(X), expected.mean(axis=0))
    np.testing.assert_allclose(post.predict(X[7]), expected.mean(axis=0)[7:8])
    assert post.predict(X[:0]).shape == (0,)
    noiseless = {} if kind == "binomial" else {"weights": np.inf}
    assert post.predict_interval(X[:0], **noiseless).shape == (0, 2)
    np.testing.assert_allclose(
        post.predict_interval(X, 0.8, **noiseless),
        np.quantile(expected, [0.1, 0.9], axis=0).T,
        atol=1e-3,
    )


@pytest.mark.parametrize("level", [0.5, 0.9, 0.999])
def test_prediction_intervals_are_mixture_quantiles(level):
    post, beta = make_posterior("weighted")
    weights = np.geomspace(0.01, 100, 60)
    sd = np.sqrt(post.draws("sigma2").reshape(-1, 1) / weights)
    distribution = stats.norm(compute_linear_predictors(post, beta, X), sd)
    lower, upper = post.predict_interval(X, level, weights=weights).T
    np.testing.assert_allclose(distribution.cdf(lower).mean(axis=0), (1 - level) / 2, rtol=0.005)
    np.testing.assert_allclose(distribution.sf(upper).mean(axis=0), (1 - level) / 2, rtol=0.005)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 10**6), st.floats(-8, 3), st.sampled_from([0.001, 0.05, 0.25]))
@example(411, 0.0, 0.25)
@example(1553, -0.5, 0.25)
def test_mixture_quantile_matches_root_finder_with_separated_modes(seed, log_std, prob):
    rng = np.random.default_rng(seed)
    means, stds = rng.standard_cauchy(7), 10**log_std * rng.gamma(2, size=7)
    actual = compute_mixture_quantile(means[None], stds[None], prob)[0]
    expected = optimize.brentq(lambda x: special.ndtr((x - means) / stds).mean() - prob, -1e7, 1e7)
    assert actual == pytest.approx(expected, abs=0.02 * stds.max())


def test_prediction_intervals_match_student_t_for_single_model():
    post = sample_exact_posterior(X[:12, :1], y[:12], prob=1 - 1e-12)
    z, centered_y = (X[:, 0] - X[:12, 0].mean()) / X[:12, 0].std(), y[:12] - y[:12].mean()
    slope = z[:12] @ centered_y / 13
    scale = np.sqrt((centered_y @ centered_y - 13 * slope**2) / 11 * (1 + 1 / 12 + z**2 / 13))
    exact_predictive = stats.t(11, y[:12].mean() + slope * z, scale)
    eta = compute_linear_predictors(post, post.draws("beta").reshape(-1, 1), X[:, :1])
    components = stats.norm(eta, np.sqrt(post.draws("sigma2")).reshape(-1, 1))
    for bound, probability in zip(post.predict_interval(X[:, :1]).T, (0.05, 0.95), strict=True):
        standard_error = components.cdf(bound).std(axis=0) / np.sqrt(MAX_INTERVAL_DRAWS)
        error = np.abs(exact_predictive.cdf(bound) - probability)
        np.testing.assert_array_less(error, 4 * standard_error)


@pytest.mark.parametrize("kind", KINDS)
def test_pointwise_log_likelihood_matches_scipy(kind):
    post, beta = make_posterior(kind)
    eta = compute_linear_predictors(post, beta, X)
    if kind == "binomial":
        expected = stats.bernoulli(special.expit(eta)).logpmf(y <= 3)
    else:
        weights = post.training.weights if kind == "weighted" else 1
        expected = stats.norm(eta, np.sqrt(post.draws("sigma2").reshape(-1, 1) / weights)).logpdf(y)
    tree = post.to_arviz()
    np.testing.assert_allclose(tree["log_likelihood"]["y"], expected.reshape(4, 100, 60))
    np.testing.assert_array_equal(tree["posterior"]["beta"].sel(covariate="x1")[0], beta[:100, 1])
    assert ("sigma2" in tree["posterior"]) == (kind != "binomial")
    subset = post.to_arviz(["x2"], log_likelihood=False)
    assert subset["posterior"]["xi"].shape == (4, 100, 1) and "log_likelihood" not in subset


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::RuntimeWarning")
def test_arviz_loo_matches_leave_one_out_refits():
    az = pytest.importorskip("arviz")
    rows, response = X[:30, :3], y[:30]
    tree = sample_exact_posterior(rows, response).to_arviz()
    inference_data = az.from_datatree(tree) if hasattr(az, "from_datatree") else tree
    densities = np.empty((2000, 30))
    for i in range(30):
        post = sample_exact_posterior(
            np.delete(rows, i, 0), np.delete(response, i), draw_count=2000
        )
        eta = post.draws("intercept") + post.draws("beta") @ rows[i]
        densities[:, i] = stats.norm.pdf(response[i], eta, post.draws("sigma2") ** 0.5).ravel()
    importance_ratios = np.exp(-tree["log_likelihood"]["y"].values).reshape(-1, 30)
    # Up to sign, both estimates are sums of logs of means. The delta method gives the variance.
    variance = sum(
        (terms / terms.mean(axis=0)).sum(axis=1).var() / len(terms)
        for terms in (densities, importance_ratios)
    )
    loo = az.loo(inference_data)
    actual = loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo
    assert actual == pytest.approx(np.log(densities.mean(axis=0)).sum(), abs=4 * np.sqrt(variance))
    assert float(az.summary(inference_data).loc["xi[x0]", "mean"]) == 1


def test_new_table_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": X[:, 0], "site": np.resize(["n", "s", "w"], 60), "b": X[:, 1]})
    post = sample_exact_posterior(frame, y)
    row = frame.iloc[[4], ::-1]
    np.testing.assert_allclose(post.predict(row), post.predict(frame)[[4]])
    np.testing.assert_allclose(post.predict_interval(row), post.predict_interval(frame)[[4]])
    assert post.coef_interval(variables="site").shape == (2, 2)


@pytest.mark.parametrize("draw_count", [8, 400])
def test_result_copies_its_data_and_pickles(draw_count):
    rows, response = X.copy(), y.copy()
    post = build_posterior(prepare_dataset(rows, response), XI[:draw_count])
    expected = build_posterior(prepare_dataset(X, y), XI[:draw_count])
    rows[:], response[:] = 0, 0
    post.draws("sigma2")[:] = 9
    for result in (post, pickle.loads(pickle.dumps(post))):
        assert result.to_arviz().identical(expected.to_arviz())
        assert repr(result) == repr(expected)


@pytest.mark.slow
def test_memory_use_is_bounded_for_500000_variables():
    p, rng = 500_000, np.random.default_rng(0)
    genotypes = rng.integers(0, 3, (20, p), np.int8)
    genotypes[:, p - 1] = genotypes[:, 7]
    index = np.stack([rng.choice([7, p - 1], (4, 1000)), rng.integers(8, p - 1, (4, 1000))], axis=2)
    pip = np.bincount(index.ravel(), minlength=p) / 4000
    ones = np.ones((4, 1000))
    draws = Draws(p, index.astype(np.int32), rng.normal(size=index.shape), ones, ones)
    estimates = dict(pip=pip, pip_mcse=pip / 100, coef=pip, intercept=1, sigma=1, converged=True)
    post = Posterior.from_fit(
        prepare_dataset(genotypes, y[:20]), draws, **estimates, kernel="", prior=None
    )
    assert post.training.X.nbytes <= 20 * 4002
    tracemalloc.start()
    assert "x499999" in repr(post)
    assert set(post.credible_sets()[0].variables) == {7, p - 1}
    assert np.isfinite(post.predict_interval(genotypes)).all()
    assert post.draws("beta", [7]).shape == (4, 1000, 1)
    with pytest.raises(ValueError, match="Pass variables="):
        post.draws("beta")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100e6


@pytest.mark.slow
def test_loading_and_summary_import_no_heavy_dependency():
    code = f"""
import sys, jspikeslab
post = jspikeslab.load({str(Path(__file__).parents[1] / "stored" / "version2.npz")!r})
print(sorted({{"jax", "pandas", "scipy", "matplotlib", "xarray"}} & set(sys.modules)))
post.summary()
print(sorted({{"jax", "matplotlib", "xarray"}} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["[]", "[]"]


@pytest.mark.parametrize(
    ("kind", "call", "message"),
    [
        ("sparse", lambda post: post.draws("sigma"), "Did you mean 'sigma2'"),
        ("sparse", lambda post: post.draws("sigma2", [0]), "applies to 'xi' and 'beta'"),
        ("sparse", lambda post: post.draws("xi", [6]), "indices from 0 to 5"),
        ("sparse", lambda post: post.draws("xi", 0.5), "indices from 0 to 5"),
        ("sparse", lambda post: post.draws("xi", [True, False]), "indices from 0 to 5"),
        ("sparse", lambda post: post.draws("xi", "x9"), "no column 'x9'"),
        ("sparse", lambda post: post.summary(95), "level must be .* got 95"),
        ("sparse", lambda post: post.credible_sets(coverage=95), "coverage must be .* got 95"),
        ("sparse", lambda post: post.credible_sets(min_purity=-1), "min_purity must be .* got -1"),
        ("sparse", lambda post: post.top_models(0), "k must be .* got 0"),
        ("sparse", lambda post: post.select("mean"), "Did you mean 'median'"),
        ("sparse", lambda post: post.select("map", fdr=0.1), "applies to the rule 'fdr'"),
        ("sparse", lambda post: post.select(fdr=5), "fdr must be .* got 5"),
        ("sparse", lambda post: post.predict_interval(X, weights=[1, 2]), "for 60 rows"),
        ("sparse", lambda post: post.predict_interval(X[:2], weights=[1, 0]), "got 0.0 in row 1"),
        ("weighted", lambda post: post.predict_interval(X), "Pass weights="),
        ("binomial", lambda post: post.predict_interval(X, weights=1), "binomial"),
        ("sparse", lambda post: post.plot("pips"), "Did you mean 'pip'"),
        ("sparse", lambda post: post.plot(ax=plt.gca()), "several panels"),
    ],
)
def test_invalid_argument_raises_descriptive_error(kind, call, message):
    with pytest.raises(ValueError, match=message):
        call(make_posterior(kind)[0])


def test_text_format_reports_data_estimates_and_convergence():
    rows, response = X.copy(), y.copy()
    rows[:, 2], response[:2] = rows[:, 0], np.nan
    post = sample_exact_posterior(rows, response)
    text = str(post)
    assert "58 rows, 6 variables" in text and "missing response or zero weight: 2" in text
    assert "x0, x2" in text or "x2, x0" in text
    assert f"{post.coef[1]:.4g}" in text and "nan" not in text
    assert len(text.splitlines()) < 25 and max(map(len, text.splitlines())) <= 80
    assert "NOT CONVERGED" in str(make_posterior("sparse", converged=False)[0])
    assert "log odds of well against ill" in str(make_posterior("binomial")[0])


def test_names_are_escaped_in_html_text_and_plots():
    names = ["<script>alert(1)</script>", r"$\frac{$", "_a & b", "\x1b[2Jline\nbreak", "w" * 300]
    post = sample_exact_posterior(pd.DataFrame(X[:, :5], columns=names), y)
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.handle_data = texts.append
    parser.feed(post._repr_html_())
    assert tags == {"div", "br", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(names[:3]) <= set(texts)
    assert all(line.isprintable() and len(line) < 100 for line in str(post).split("\n"))
    post.plot().canvas.draw()  # unescaped, the second name is invalid mathtext


def test_plots_contain_posterior_values():
    post = sample_exact_posterior(X, y)
    ax = plt.subplots()[1]
    assert post.plot("coef", ax=ax, top=2) is ax.figure
    np.testing.assert_array_equal(ax.lines[-1].get_xdata(), post.coef[:2])
    interval_bounds = np.array(ax.collections[0].get_segments())[:, :, 0]
    np.testing.assert_array_equal(interval_bounds, post.coef_interval()[:2])
    ax = post.plot("pip").axes[0]
    assert [text.get_text() for text in ax.get_legend().texts] == ["x0", "x1"]
    assert sorted(ax.lines[0].get_ydata()) == sorted(post.pip)
    assert len(post.plot("models", top=3).axes[0].patches) == post.top_models(3)["size"].sum()
    size_lines = post.plot("trace", top=2).axes[0].child_axes[0].lines
    np.testing.assert_array_equal([line.get_ydata() for line in size_lines], post.draws("size")[:2])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_all_methods_support_empty_model(family):
    post = build_posterior(
        prepare_dataset(X[:, :1], y > 3, family=get_family(family)), np.zeros((8, 1), bool)
    )
    assert "No 95% credible set" in str(post)
    assert post.top_models().variables.tolist() == [()]
    assert post.select("map").size == post.select(fdr=0.1).size == 0
    assert not post.summary().to_numpy().any()
    assert np.isfinite(post.predict_interval(X[:, 0])).all()
    assert len(post.plot().axes) == 4
