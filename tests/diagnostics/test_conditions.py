"""Assumption 2.1, compared with closed forms, enumeration and the paper's examples."""

import pickle
from itertools import product

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from numpyro.distributions import constraints
from scipy import stats

import jspikeslab as jss
from jspikeslab.diagnostics import check_prior, model_mass
from jspikeslab.diagnostics.model_mass import compute_model_mass
from jspikeslab.presets import PRESETS

PROPER_VARIANCE_PRIOR = dist.InverseGamma(2.0, 1.0)


def make_true_beta(p, s, value=1.0):
    return value * (np.arange(p) < s)


def build_report(model=None, *, n=100, s=3, sigma=1.0, **prior_options):
    prior = jss.SpikeSlab(jss.IIDBernoulli(50, 0.02) if model is None else model, **prior_options)
    return check_prior(prior, n=n, beta=make_true_beta(prior.p, s), sigma=sigma)


def get_status(report, prefix):
    return next(row.verdict for row in report.rows if row.condition.startswith(prefix))


class OpaqueDistribution(dist.Distribution):
    """A custom distribution that wraps another, so that no closed form applies."""

    support = constraints.real

    def __init__(self, distribution):
        self.distribution = distribution
        super().__init__(distribution.batch_shape)

    def sample(self, key, sample_shape=()):
        return self.distribution.sample(key, sample_shape)

    def log_prob(self, value):
        return self.distribution.log_prob(value)


class MarkovModelPrior(dist.Distribution):
    """A custom model prior: a Markov chain with positively correlated neighbouring indicators."""

    support = constraints.independent(constraints.boolean, 1)

    def __init__(self, p):
        super().__init__(event_shape=(p,))

    def log_prob(self, value):
        prob = jnp.where(jnp.concatenate([jnp.zeros(1), value[:-1]]) == 1, 0.3, 0.05)
        return jnp.log(jnp.where(value == 1, prob, 1 - prob)).sum()


@pytest.mark.parametrize(("p", "A2"), [(100, 0.2751), (1000, 0.1826), (100_000, 0.1095)])
def test_example_2_2(p, A2):
    report = build_report(jss.IIDBernoulli(p, 1 / p), s=5)
    assert pytest.approx(A2, abs=5e-5) == report.A2  # and not 1, as printed
    assert pytest.approx(-stats.binom.logsf(2, p, 1 / p) / (2 * np.log(p))) == report.A2
    assert report.pi_empty == pytest.approx(np.exp(-1), abs=0.2 / p)
    assert pytest.approx(1 - (p - 5) * np.log1p(-1 / p) / (5 * np.log(p))) == report.A1
    assert pytest.approx((report.A1 + report.A3 + 1) / report.A2) == report.K


@pytest.mark.parametrize(("c", "a"), [(1.0, 1.0), (3.0, 2.0), (0.5, 1.5)])
def test_example_2_3(c, a):
    """Here B3 = B4 = a. The appendix bounds A1 and A2 at each p, and so gives the limits."""
    for p in (100, 10_000):
        report = build_report(jss.Complexity(p, c, a), s=4)
        assert a + 1 + np.log(2 * c) / np.log(p) >= report.A1
        assert a - np.log(2 / c) / np.log(p) <= report.A2
        assert report.pi_empty == pytest.approx(1 - p**-a / c)


def test_example_4_4():
    p, s, tau = 1000, 5, 3.0
    mass = compute_model_mass(jss.IIDBernoulli(p, 1 / p), make_true_beta(p, s) > 0)
    assert mass.compute_overfit_odds(50) == pytest.approx(0.9960, abs=5e-5)
    assert np.exp(mass.log_sizes[s + 1] - mass.log_true_model) == pytest.approx(1.37e12, rel=3e-3)
    report = build_report(slab=dist.Normal(0.0, tau))
    assert report.L_n == pytest.approx(report.z1n / tau**2, rel=1e-4)


@pytest.mark.parametrize(("c", "a"), [(1.0, 1.0), (20.0, 2.0), (0.1, 1.0)])
def test_example_4_5(c, a):
    """The factor is B2 = 1 / c; with B3 = a instead, the last case would violate the bound."""
    p, s, K, rho = 200, 3, 4, 2.5
    odds = compute_model_mass(
        jss.Complexity(p, c, a), make_true_beta(p, s) > 0
    ).compute_overfit_odds(K * s)
    assert odds == pytest.approx((s + 1) * p**-a / c)
    assert odds <= (K + 1) * s * p**-a / c
    assert build_report(slab=dist.Laplace(0.0, 1 / rho)).L_n == pytest.approx(rho, rel=1e-6)


MODEL_PRIORS = {
    "unequal": jss.IIDBernoulli(8, np.linspace(0.02, 0.3, 8)),
    "forced and excluded": jss.IIDBernoulli(8, [1, 0.2, 0.1, 0, 0.1, 0.3, 0.1, 0.1]),
    "beta": jss.BetaBernoulli(8, 1.0, 8.0),
    "capped": jss.SizePrior([0, -1, -2, -4, -5, *[-np.inf] * 4]),
    "custom": MarkovModelPrior(8),
}


@pytest.mark.parametrize("name", MODEL_PRIORS)
def test_model_mass_matches_enumeration(name):
    model, xi = MODEL_PRIORS[name], np.array(list(product([0, 1], repeat=8)))
    prob = np.exp(np.array([model.log_prob(jnp.asarray(row)) for row in xi], np.float64))
    size, is_superset = xi.sum(axis=1), xi[:, :2].all(axis=1)
    true_model_prob, log_p = prob[is_superset & (size == 2)].item(), np.log(8)
    tails = {t: prob[size > t].sum() for t in range(1, 8)}
    report = build_report(model, s=2)
    assert report.pi_empty == pytest.approx(prob[0], rel=1e-5)
    assert pytest.approx(-np.log(true_model_prob) / (2 * log_p), rel=1e-5) == report.A1
    A2 = min(-np.log(tail) / (t * log_p) for t, tail in tails.items() if tail)
    assert pytest.approx(A2, rel=1e-4) == report.A2
    odds = max(
        (prob[is_superset & (size == 2 + j)].sum() / true_model_prob) ** (1 / j) for j in (1, 2, 3)
    )
    actual = compute_model_mass(model, make_true_beta(8, 2) > 0).compute_overfit_odds(3)
    assert actual == pytest.approx(odds, rel=1e-5)


def test_truncated_recurrence_gives_upper_bounds(monkeypatch):
    model = jss.IIDBernoulli(300, np.random.default_rng(0).uniform(0, 0.01, 300))
    exact = compute_model_mass(model, make_true_beta(300, 3) > 0)
    monkeypatch.setattr(model_mass, "MAX_RECURRENCE_ELEMENTS", 20 * 300)
    truncated = compute_model_mass(model, make_true_beta(300, 3) > 0)
    assert (truncated.log_sizes >= exact.log_sizes - 1e-9).all()
    assert truncated.log_sizes[-1] > exact.log_sizes[-1] + 1
    assert truncated.compute_tail_exponent(1.0) == pytest.approx(exact.compute_tail_exponent(1.0))


def test_violated_vacuous_and_undecided_conditions():
    capped = build_report(jss.SizePrior([0.0, 0.0, *[-np.inf] * 9]), s=3)
    assert (np.inf, np.inf, np.inf) == (capped.A1, capped.A2, capped.K)
    assert get_status(capped, "2.1(b) A1") == get_status(capped, "3.7") == "not met"
    uniform = build_report(jss.IIDBernoulli(200, 0.5))
    assert pytest.approx(201 * 0.5**200 / np.log(200), rel=1e-6, abs=0) == uniform.A2
    assert get_status(uniform, "3.7") == "vacuous"
    custom = build_report(MarkovModelPrior(30))
    assert custom.pi_empty == pytest.approx(0.95**30)
    assert get_status(custom, "2.1(b) A2") == "undecided"
    assert get_status(build_report(slab=jss.GPrior(9)), "2.1(d)") == "undecided"
    assert get_status(build_report(slab=dist.Uniform(-1.0, 1.0)), "2.1(d)") == "not met"


@pytest.mark.parametrize(
    "wrap",
    [lambda distribution: distribution, OpaqueDistribution],
    ids=["closed form", "quadrature"],
)
@pytest.mark.parametrize(("n", "normal_quantile"), [(100, 13.938), (1000, 44.631)])
@pytest.mark.slow
def test_normal_and_laplace_spike_tail_quantiles(wrap, n, normal_quantile):
    assert build_report(n=n, spike=wrap(dist.Normal(0.0, 1e-3))).z0n == pytest.approx(
        normal_quantile * 1e-3, abs=5e-7
    )
    assert build_report(n=n, spike=wrap(dist.Laplace(0.0, 1e-5))).z0n == pytest.approx(n * 1e-5)
    assert build_report(n=n).z0n == 0


@pytest.mark.parametrize(
    ("spike", "n", "expected"),
    [
        (dist.Cauchy(0.0, 1e-3), 100, 1e-3 * 2 / np.pi * np.exp(100.0)),
        (dist.Cauchy(0.0, 1e-3), 1000, np.inf),
        (dist.StudentT(5.0, 0.0, 0.01), 30, 0.01 * stats.t.isf(np.exp(-30) / 2, 5)),
        (dist.Uniform(-2e-4, 1e-4), 100, 2e-4),
        (dist.Normal(-0.5, 1e-4), 100, 0.5 + 1e-4 * stats.norm.isf(np.exp(-100))),
    ],
)
@pytest.mark.slow
def test_tail_quantile_by_quadrature_matches_closed_form(spike, n, expected):
    assert build_report(n=n, spike=spike).z0n == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "wrap", [lambda distribution: distribution, OpaqueDistribution], ids=["built-in", "custom"]
)
def test_slab_constants_match_closed_form(wrap):
    report = build_report(slab=wrap(dist.Cauchy(0.3, 0.2)), sigma=0.5)
    assert report.z1n == pytest.approx(2 + np.sqrt(3 * np.log(50) / 100))
    assert pytest.approx(-stats.cauchy.logpdf(-report.z1n, 0.3, 0.2) / np.log(50)) == report.A3
    assert report.L_n == pytest.approx(1 / 0.2, rel=1e-5)  # at one scale from the centre
    assert build_report(slab=wrap(dist.Normal(0.0, 1e4))).L_n < 1e-7


@pytest.mark.slow
def test_slab_minimum_in_interior_of_interval():
    slab = dist.MixtureSameFamily(
        dist.Categorical(jnp.array([0.5, 0.5])), dist.Normal(jnp.array([-1.0, 1.5]), 0.25)
    )
    assert pytest.approx(-stats.norm.logpdf(1.25, 0, 0.25) / np.log(50), rel=1e-6) == (
        build_report(slab=slab).A3
    )


def test_unscaled_and_per_column_distributions():
    def compute_constants(scale, **options):
        components = dict(spike=dist.Normal(0.0, 1e-3 * scale), slab=dist.Normal(0.0, 0.5 * scale))
        report = build_report(sigma=4.0, **components, **options)
        return np.array([report.z0n, report.A3, report.L_n])

    np.testing.assert_allclose(
        compute_constants(4.0, scale_by_sigma=False), compute_constants(1.0), rtol=1e-6
    )
    worst_case = np.maximum(compute_constants(0.5), compute_constants(2.0))
    np.testing.assert_allclose(compute_constants(np.linspace(0.5, 2, 50)), worst_case, rtol=1e-4)


@pytest.mark.parametrize(
    ("variance", "expected"),
    [
        (PROPER_VARIANCE_PRIOR, "met"),
        (dist.Uniform(0.5, 2.0), "met"),
        (dist.Uniform(2.0, 3.0), "not met"),
        (dist.Uniform(0.5, 1.0), "not met"),
        (dist.Delta(1.0), "not met"),
        (jss.Jeffreys(), "not met"),
    ],
)
def test_variance_prior_status(variance, expected):
    assert get_status(build_report(variance=variance), "2.1(a)") == expected


def test_preset_statuses():
    beta = make_true_beta(500, 5)
    assert (
        get_status(check_prior(jss.presets.narisetty_he, n=100, beta=beta), "2.1(c)") == "not met"
    )
    castillo = check_prior(jss.presets.castillo, n=100, beta=beta)
    assert [row.verdict for row in castillo.rows[1:]] == ["met"] * 6


@pytest.mark.parametrize(
    ("options", "violated_conditions"),
    [
        ({}, []),
        (dict(slab=dist.Normal(0.0, 1e-4)), ["2.1(d) A3"]),
        (dict(slab=dist.Normal(0.0, 0.25)), ["2.1(d) A3"]),  # A3 = 3.57
        (dict(slab=dist.Normal(0.0, 0.3)), []),  # A3 = 2.49
        (dict(model=jss.IIDBernoulli(50, 0.5)), ["2.1(b) A2"]),
        (dict(model=jss.IIDBernoulli(50, 0.05)), ["2.1(b) A2"]),  # A2 log p = 0.33
        (dict(model=jss.IIDBernoulli(50, 0.035)), []),  # A2 log p = 0.64
        (dict(spike=dist.Normal(0.0, 0.01)), ["2.1(c) z0"]),
    ],
)
def test_verdicts_name_the_violated_condition(options, violated_conditions):
    report = build_report(variance=PROPER_VARIANCE_PRIOR, **options)
    actual = [row.condition[:9] for row in report.rows if row.verdict == "not met"]
    assert actual == violated_conditions
    assert report.assumption_met == (not violated_conditions)


def test_only_the_jiang_sun_preset_meets_the_assumption():
    beta = make_true_beta(500, 5)
    presets = dict(PRESETS)
    with pytest.raises(ValueError, match="slab_scale=None"):
        check_prior(presets.pop("polygenic"), n=100, beta=beta)
    reports = {name: check_prior(preset, n=100, beta=beta) for name, preset in presets.items()}
    assert [name for name, report in reports.items() if report.assumption_met] == ["jiang_sun"]
    default = reports["default"]
    assert [row.verdict for row in default.rows[1:6]] == ["met"] * 5
    density = stats.cauchy.pdf(default.z1n, scale=np.geomspace(0.3, 1, 6)).mean()
    assert pytest.approx(-np.log(density) / np.log(500), rel=1e-6) == default.A3
    g_prior_report = build_report(slab=jss.GPrior(9), variance=PROPER_VARIANCE_PRIOR)
    assert np.isnan(g_prior_report.assumption_met)


def test_report_supports_str_to_frame_and_pickle():
    report = pickle.loads(pickle.dumps(build_report(variance=PROPER_VARIANCE_PRIOR)))
    frame = report.to_frame()
    assert frame.columns.tolist() == ["condition", "value", "value_upper", "threshold", "verdict"]
    assert frame.value[0] == pytest.approx(stats.invgamma.pdf(1.0, 2.0))
    assert frame.threshold[4] == pytest.approx(np.sqrt(np.log(50) / 100) / 50)
    line = next(line for line in str(report).splitlines() if line.startswith("2.1(b) A2"))
    assert line.split()[-3:] == [f"{report.A2:.4g}", f"{0.5 / np.log(50):.4g}", "met"]
    assert not hasattr(report, "A4")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(beta=np.ones(3)), "got 3 entries"),
        (dict(beta=np.full(5, np.nan)), "5 non-finite entries"),
        (dict(sigma=0), "sigma must be .*got 0"),
        (dict(n=2.5), r"n must be .*got 2\.5"),
    ],
)
def test_invalid_input_error_names_cause(overrides, message):
    with pytest.raises(ValueError, match=message):
        check_prior(jss.presets.default(9, 5), **{"n": 9, "beta": np.ones(5), **overrides})
