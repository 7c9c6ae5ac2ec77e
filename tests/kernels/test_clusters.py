"""Random intercepts against numerical integration, and by Geweke's joint distribution test."""

from dataclasses import replace
from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jspikeslab as jss
from jspikeslab.adaptation import warmup
from jspikeslab.api.traced import build_raw_design
from jspikeslab.families.augmentation import Draw
from jspikeslab.families.random_intercepts import add_random_intercepts
from jspikeslab.families.registry import get_family
from jspikeslab.kernels import chain
from jspikeslab.kernels.model_builder import ColumnPartition, build_model
from tests.helpers.exact_posteriors import (
    ExactPosterior,
    assert_mean_matches,
    assert_posterior_matches,
    iterate_models,
)

pytestmark = pytest.mark.slow

PRIOR = jss.SpikeSlab(jss.IIDBernoulli(3, 0.5), slab=dist.Normal(0.0, 1.0))
CLUSTER_SIZES = {"mixed": [1, 1, 1, 2, 2, 3, 4, 6, 8, 12], "single rows": [1] * 12 + [2]}


def make_clustered_data(sizes, cluster_sd):
    """Return X, whose column 0 is constant within clusters, y, the labels and the weights."""
    rng = np.random.default_rng(1)
    codes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X, weights = rng.normal(2, 3, (len(codes), 3)), rng.uniform(0.5, 2, len(codes))
    X[:, 0] = rng.normal(size=len(sizes))[codes]
    y = 5 + X @ [0.8, 0.12, 0] + cluster_sd * rng.normal(size=len(sizes))[codes]
    return X, y + rng.normal(size=len(y)) / weights**0.5, codes, weights


def integrate_clustered_posterior(X, y, codes, weights):
    """Return the posterior, the mean log ratio of the sds, and the mean of each row's predictor.

    The slab is N(0, sigma^2), and all models are equally likely. Given the ratio, y is normal with
    a dense covariance.
    """
    center = np.average(X, 0, weights)
    scale = np.average((X - center) ** 2, 0, weights) ** 0.5
    Z, n, terms = (X - center) / scale, len(y), []
    for xi in iterate_models(X.shape[1]):
        for log_ratio in np.linspace(-12, 8, 161):
            signal = Z * xi @ Z.T + np.exp(2 * log_ratio) * (codes[:, None] == codes)
            precision = np.linalg.inv(np.diag(1 / weights) + signal)
            dual = precision @ (y - precision.sum(0) @ y / precision.sum())
            rss = dual @ (y - y.mean())
            log_weight = np.linalg.slogdet(precision)[1] - np.log(precision.sum())
            log_weight = (log_weight - (n - 1) * np.log(rss)) / 2
            log_weight += log_ratio - np.logaddexp(0, 2 * log_ratio)  # a half-Cauchy prior
            sigma = np.sqrt(rss / 2) / special.poch((n - 2) / 2, 0.5)
            coef = xi * (dual @ Z) / scale
            terms.append((log_weight, xi, coef, sigma, log_ratio, y - dual / weights))
    log_weights, *values = map(np.array, zip(*terms, strict=True))
    probability = special.softmax(log_weights)
    pip, coef, sigma, log_ratio, predictor = (probability @ value for value in values)
    return ExactPosterior(pip, coef, sigma, values[0], probability), log_ratio, predictor


@cache
def fit_clustered_data(sizes_name, cluster_sd):
    X, y, codes, weights = data = make_clustered_data(CLUSTER_SIZES[sizes_name], cluster_sd)
    return jss.fit(X, y, PRIOR, weights=weights, clusters=codes, num_samples=300), data


@pytest.mark.parametrize(
    ("sizes_name", "cluster_sd"), [("mixed", 0), ("mixed", 1), ("mixed", 100), ("single rows", 1)]
)
def test_gaussian_fit_matches_numerical_integration(sizes_name, cluster_sd):
    post, (X, y, codes, weights) = fit_clustered_data(sizes_name, cluster_sd)
    expected, log_ratio, predictor = integrate_clustered_posterior(X, y, codes, weights)
    assert_posterior_matches(post, expected)
    log_ratios = np.log(post.draws("cluster_sd") / post.draws("sigma2") ** 0.5)
    assert_mean_matches(log_ratios.mean(1), log_ratio, max_standard_error=0.04)
    # A predictor's posterior sd is below 1.5 sigma, and the draws are nearly independent.
    tolerance = 5 * 1.5 * post.sigma / np.sqrt(log_ratios.size / 2)
    np.testing.assert_allclose(post.predict(X, clusters=codes), predictor, atol=tolerance)


def test_predictions_add_a_known_effect_and_integrate_out_a_new_one():
    post, (X, y, codes, weights) = fit_clustered_data("mixed", 100)
    table = post.cluster_effects()
    assert table.index.tolist() == list("0123456789") and "Random intercepts" in repr(post)
    effects = post.samples.extras["cluster_effects"][..., : len(table)]
    eta = post.draws("intercept")[..., None] + post.draws("beta") @ X.T
    sigma, cluster_sd = post.draws("sigma2") ** 0.5, post.draws("cluster_sd")

    rows, labels = X[[0, 0]], [str(codes[0]), "unseen"]
    known_mean, new_mean = post.predict(rows, clusters=labels)
    assert known_mean - new_mean == pytest.approx(table.effect[labels[0]])
    known, new = post.predict_interval(rows, 0.9, weights=1, clusters=labels)
    np.testing.assert_allclose(post.predict_interval(rows, 0.9, weights=1), [new, new])
    for bounds, mean, std in [
        (known, eta[..., 0] + effects[..., codes[0]], sigma),
        (new, eta[..., 0], np.hypot(sigma, cluster_sd)),
    ]:
        probability = stats.norm.cdf(bounds[:, None, None], mean, std).mean((1, 2))
        np.testing.assert_allclose(probability, [0.05, 0.95], atol=0.005)

    expected = stats.norm.logpdf(y, eta + effects[..., codes], sigma[..., None] / weights**0.5)
    np.testing.assert_allclose(post.to_arviz()["log_likelihood"]["y"], expected, rtol=1e-6)


def test_saved_file_has_the_effects_only_with_the_data(tmp_path):
    post, (X, _, codes, _) = fit_clustered_data("mixed", 1)
    post.save(tmp_path / "full", include_data=True)
    actual = jss.load(tmp_path / "full").predict(X, clusters=codes)
    np.testing.assert_array_equal(actual, post.predict(X, clusters=codes))

    post.save(tmp_path / "default")
    with np.load(tmp_path / "default") as archive:
        assert [name for name in archive if "cluster" in name] == ["extras/cluster_sd"]
    loaded = jss.load(tmp_path / "default")
    intervals = [result.predict_interval(X, weights=1) for result in (loaded, post)]
    np.testing.assert_array_equal(*intervals)
    with pytest.raises(ValueError, match=r"Predicting with clusters requires .* include_data=True"):
        loaded.predict(X, clusters=codes)


def draw_joint_distribution(family, Z, codes, replicate_count):
    """Return prior draws of (beta, sigma^2, intercept, cluster sd, effects), and y given each.

    A wide uniform prior replaces the flat prior of the intercept. Only the replicates whose y is
    far from its bounds are retained, so both priors give them the same posterior.
    """
    rng, is_gaussian = np.random.default_rng(0), family == "gaussian"
    count = 20 * replicate_count
    sigma = stats.invgamma(3, scale=2).rvs(count, rng) ** 0.5 if is_gaussian else np.ones(count)
    beta = sigma[:, None] * rng.standard_t(4, (count, len(Z))) * (rng.random((count, len(Z))) < 0.5)
    cluster_sd = sigma * np.abs(rng.standard_t(1 if is_gaussian else 4, count))
    effects = cluster_sd[:, None] * rng.normal(size=(count, codes.max() + 1))
    intercept = rng.uniform(-1, 1, count) * (1e5 if is_gaussian else 15)
    y = intercept[:, None] + beta @ Z + effects[:, codes]
    if is_gaussian:
        y += sigma[:, None] * rng.normal(size=y.shape)
    else:
        y = 1.0 * (y + rng.logistic(size=y.shape) > 0)
    is_retained = np.abs(y.mean(1) - 0.5) < (5e4 if is_gaussian else 0.3)
    draws = beta, sigma**2, intercept, cluster_sd, effects, y
    return [values[is_retained][:replicate_count] for values in draws]


def compute_statistics(Z, codes, beta, sigma2, intercept, cluster_sd, effects, y):
    eta, log_ratio = (
        intercept[:, None] + beta @ Z + effects[:, codes],
        np.log(cluster_sd**2 / sigma2),
    )
    statistics = {
        "size": (beta != 0).sum(1),
        "cluster-level column": beta[:, 0] != 0,
        "coefficients": np.log1p(beta**2 / sigma2[:, None]).sum(1),
        "sigma": np.log(sigma2),
        "ratio": log_ratio,
        "squared ratio": log_ratio**2,
        "effects": np.square(effects / cluster_sd[:, None]).sum(1),
        "mean effect": np.square(effects.mean(1) / cluster_sd),
        "residuals": np.log(np.square(y - eta).sum(1) / sigma2),
    }
    return {name: values.astype(float) for name, values in statistics.items()}


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
@jax.enable_x64(True)
def test_steps_preserve_the_joint_distribution(family):
    X, _, codes, _ = make_clustered_data([1, 2, 3, 4, 6], 0)
    (n, p), Z = X.shape, stats.zscore(X).T
    initial_draws = draw_joint_distribution(family, Z, codes, 4000)
    slab, variance = dist.StudentT(4.0, 0.0, 1.0), dist.InverseGamma(3.0, 2.0)
    prior = jss.SpikeSlab(jss.IIDBernoulli(p, 0.5), slab=slab, variance=variance)
    likelihood, design = (
        get_family(family),
        build_raw_design(Z, stats.zscore(codes), n - 1, np.ones(p)),
    )
    inner = likelihood.build_augmentation()
    model = build_model(
        design,
        prior,
        ColumnPartition(p, np.arange(0), np.arange(p)),
        row_count=n,
        rounding_error=0.0,
        augmentation=add_random_intercepts(inner, codes, likelihood, design, prior),
    )

    def run_chain(model, seed, beta, sigma2, intercept, cluster_sd, effects, y):
        state = chain.init(model, jnp.where(beta != 0, jnp.arange(p, dtype=jnp.int32), p))
        tuning = warmup.init_tuning(
            model, warmup.init_adaptation(model, state, 1), None, p, jnp.array(False)
        )
        model = model._replace(design=replace(model.design, response=y))
        latent = state.latent._replace(
            variance_ratio=cluster_sd**2 / sigma2,
            effects=state.latent.effects.at[: len(effects)].set(effects),
        )
        key, draw = (
            jax.random.wrap_key_data(~seed),
            Draw(state.active_indices, beta, sigma2, intercept),
        )
        latent = model.augmentation.update(key, latent, model.design, draw, False)
        state = state._replace(seed=seed, beta=beta, sigma2=sigma2, latent=latent)

        def run_step(state, _):
            state, info, _ = chain.step(state, model, tuning)
            return state, info.draw

        draw = jax.tree.map(lambda x: x[-1], jax.lax.scan(run_step, state, length=4)[1])
        beta = jnp.zeros(p).at[draw.active_indices].set(draw.beta, mode="drop")
        effects = draw.extras["cluster_effects"][: len(effects)]
        return beta, draw.sigma2, draw.intercept, draw.extras["cluster_sd"], effects, y

    seeds = np.random.default_rng(2).integers(2**32, size=(4000, 2), dtype=np.uint32)
    run_chains = jax.jit(jax.vmap(run_chain, (None, *[0] * 7)))
    final_draws = jax.device_get(run_chains(model, seeds, *initial_draws))
    before, after = (compute_statistics(Z, codes, *x) for x in (initial_draws, final_draws))
    assert np.corrcoef(before["ratio"], after["ratio"])[0, 1] < 0.8
    for name in before:
        difference = after[name] - before[name]
        assert abs(difference.mean()) <= 4 * stats.sem(difference), name


@jax.enable_x64(True)
def test_sample_matches_numerical_integration_and_requires_concrete_labels():
    X, y, codes, _ = make_clustered_data(CLUSTER_SIZES["mixed"], 1)
    expected, log_ratio, _ = integrate_clustered_posterior(X, y, codes, np.ones(len(y)))
    sample = partial(jss.sample, jax.random.key(0), X, y, PRIOR, num_warmup=20, num_chains=16)
    result = sample(num_samples=200, clusters=codes)
    np.testing.assert_array_less(np.abs(result.pip - expected.pip), 5 * result.pip_mcse + 1e-4)
    log_ratios = np.log(result.draws("cluster_sd") / result.sigma2**0.5)
    assert_mean_matches(log_ratios.mean(1), log_ratio, max_standard_error=0.04)
    with pytest.raises(ValueError, match="clusters must be concrete"):
        jax.eval_shape(lambda labels: sample(clusters=labels), codes)


def test_fit_many_combines_clusters_with_a_binary_response_and_missing_values():
    rng, codes = np.random.default_rng(0), np.arange(240) % 20
    X, effects = rng.normal(size=(240, 3)), 2 * rng.normal(size=20)
    y = 2 * X[:, 0] + effects[codes] + rng.logistic(size=240) > 0
    X[:24, 0] = np.nan
    labels = [codes, rng.permutation(codes)]
    options = {"family": "binomial", "pip_tol": 0.05}
    post, shuffled = jss.fit_many(X, [y, y], clusters=labels, **options)
    assert post.select().tolist() == [0] and post.missing == {"x0": 24}
    assert post.draws("cluster_sd").mean() > 1.2 > 0.6 > shuffled.draws("cluster_sd").mean()
    estimates = post.cluster_effects().effect[np.arange(20).astype(str)]
    assert np.corrcoef(estimates, effects)[0, 1] > 0.8
    imputed = post.impute(X)[:24, 0]
    assert imputed[y[:24]].mean() > imputed[~y[:24]].mean() + 0.3
