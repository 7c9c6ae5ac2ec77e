"""The hyperprior of the slab's multiplier: validation, propriety and the mode search's scores."""

from functools import partial

import jax
import numpy as np
import numpyro.distributions as dist
import pytest
from scipy import special, stats

import jspikeslab as jss
from jspikeslab.adaptation.modes.scoring import score_model
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.execution.attempts import plan_first_attempt
from jspikeslab.execution.settings import validate_settings
from jspikeslab.families.registry import get_family
from jspikeslab.families.separation import check_separation, has_heavy_tails
from jspikeslab.kernels.sweep_builder import estimate_size_tail
from tests.helpers.exact_posteriors import make_data
from tests.helpers.loop_helpers import build_model


def make_prior(p, slab_scale, **options):
    options = {"slab": dist.Normal(0.0, 1.0)} | options
    return jss.SpikeSlab(jss.IIDBernoulli(p, 0.5), slab_scale=slab_scale, **options)


INVALID_CALLS = {
    "slab_scale prior must be an instance": lambda: make_prior(3, 0.5),
    "no mass on negative values": lambda: make_prior(3, dist.Normal(0.0, 1.0)),
    "must be continuous": lambda: make_prior(3, dist.Poisson(1.0)),
    "scalar arguments": lambda: make_prior(3, dist.HalfNormal(np.ones(3))),
    "must be proper": lambda: make_prior(3, jss.Jeffreys()),
    "low < high": lambda: make_prior(3, dist.LogUniform(1.0, 0.1, validate_args=False)),
    "None with a GPrior": lambda: make_prior(3, dist.HalfNormal(), slab=jss.GPrior(9)),
    "log_prob requires": lambda: make_prior(3, dist.HalfNormal()).log_prob(np.ones(7)),
    "max_size must be .* got 0": lambda: jss.presets.polygenic(10, 3, max_size=0),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_argument_raises_descriptive_error(message):
    with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
        INVALID_CALLS[message]()


@pytest.mark.slow
def test_prior_draws_share_one_multiplier():
    prior = make_prior(2000, dist.LogUniform(0.01, 1.0), variance=dist.Delta(1.0))
    xi, beta, _ = prior.unpack(prior.sample(jax.random.key(0), (300,)))
    scales = np.sqrt((beta**2).sum(1) / xi.sum(1))
    assert stats.kstest(scales, stats.loguniform(0.01, 1).cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("n", "p", "message"), [(80, 70, "are perfectly separated"), (40, 600, "may be perfectly")]
)
def test_heavy_tailed_hyperprior_is_rejected_if_many_columns_separate_the_classes(n, p, message):
    X, y = make_data(n, p, signal=0)
    prepare = partial(prepare_dataset, y=y > np.median(y), family=get_family("binomial"))
    heavy_prior, light_prior = (
        make_prior(p, hyperprior) for hyperprior in (dist.HalfCauchy(), dist.HalfNormal())
    )
    assert has_heavy_tails(heavy_prior) and not has_heavy_tails(light_prior)
    check_separation(prepare(X), light_prior)
    check_separation(prepare(X[:, :5]), heavy_prior)
    with pytest.raises(ValueError, match=f"{message}.*slab_scale=HalfCauchy"):
        check_separation(prepare(X), heavy_prior)


def test_learned_scale_starts_with_sweeps_if_the_prior_favors_large_models():
    settings = validate_settings(0.01, None, None, None, None, "float64")
    for p, expected in ((100, False), (130, True)):
        model = build_model(*make_data(200, p), make_prior(p, dist.HalfNormal()))
        assert estimate_size_tail(model, 64) == pytest.approx(stats.binom(p, 0.5).sf(64))
        assert plan_first_attempt(model, np.zeros(0, int), settings).uses_sweeps == expected


@pytest.mark.slow
@jax.enable_x64(True)
def test_mode_scores_integrate_the_multiplier_from_any_reference_value():
    X, y = make_data(60, 3, signal=10.0)
    model = build_model(X, y, make_prior(3, dist.LogUniform(1e-3, 100.0), variance=dist.Delta(1.0)))
    Z, scales = stats.zscore(X)[:, [0, 2]], np.geomspace(1e-3, 100, 400)
    eigenvalues, eigenvectors = np.linalg.eigh(Z.T @ Z)
    variances = 1 + np.outer(scales**2, eigenvalues)
    log_factors = scales[:, None] ** 2 * (y @ Z @ eigenvectors) ** 2 / variances - np.log(variances)
    expected = special.logsumexp(log_factors.sum(1) / 2) - np.log(len(scales))

    @jax.jit
    def score(model, reference_scale, indices):
        design, sigma2 = model.design, model.kernel.variance.value
        response = design.get_weighted_response()
        return score_model(model, design, response, sigma2, reference_scale, indices)

    padding = model.design.p
    for reference_scale in np.array([2e-3, 50.0]):
        pair, empty = (
            score(model, reference_scale, np.int32(indices)) for indices in ([0, 2], [padding] * 2)
        )
        assert pair.log_posterior - empty.log_posterior == pytest.approx(expected, abs=0.05)
        assert 4 < pair.slab_scale < 16
