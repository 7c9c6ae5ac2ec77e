"""Counts, trials, Student's t noise and censoring: posteriors, results and invalid inputs."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from scipy import stats
from scipy.special import logsumexp

import jspikeslab as jss
from jspikeslab.api.preparation import FitPreparer
from jspikeslab.core.random_stream import draw_seeds
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.data.row_inputs import RowInputs
from jspikeslab.execution.settings import validate_settings
from jspikeslab.families.registry import get_family
from jspikeslab.inference import loop
from jspikeslab.inference.schedule import make_budget
from jspikeslab.inference.state import Problem
from jspikeslab.integrations.cli import main
from jspikeslab.kernels import chain
from jspikeslab.posterior.draws import Draws
from tests.helpers.likelihood_cases import (
    PARAMETER_NAMES,
    Case,
    build_prior,
    build_reference,
    compute_reference_log_density,
    integrate_posterior,
)

CHAIN_COUNT, WARMUP_STEP_COUNT, STEP_COUNT = 32, 60, 200
CASES = {
    "counts": Case("negative_binomial", max_offset=1.0),
    "counts near 1e5": Case("negative_binomial", 11.5, (0.2, 0.1), 5.0, max_offset=1.0),
    "trials": Case("binomial", -4.0, (0.1, 0.05), trials=1000, max_offset=3.0),
    "student t": Case("student_t", max_offset=1.0),
    "censored": Case("gaussian", censored_fraction=0.4),
}
X, _, _ = CASES["counts"].simulate()
COUNTS, IS_FIRST_ROW = np.arange(len(X)) % 4, np.arange(len(X)) == 0

for_each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


@jax.jit
def run_chains(model):
    """Return the draws of untuned chains. They compile several times faster than a fit."""
    seeds, p = draw_seeds(jax.random.key(0), (CHAIN_COUNT,)), model.design.p
    budget = make_budget(num_warmup=0, num_samples=STEP_COUNT, jumps_per_step=4)
    state = loop.init(seeds, jax.numpy.full(4, p, np.int32), Problem(model, budget), 0)

    def advance(chains, _):
        chains, info, _ = jax.vmap(chain.step, (0, None, None))(chains, model, state.tuning)
        return chains, info.draw

    return jax.lax.scan(advance, state.chains, length=WARMUP_STEP_COUNT + STEP_COUNT)[1]


@pytest.mark.slow
@for_each_case
def test_posterior_matches_numerical_integration(case):
    X, y, rows = case.simulate()
    family, settings = get_family(case.family, rows), validate_settings(0.01, *[None] * 5)
    dataset = prepare_dataset(X, y, family=family, row_inputs=RowInputs(**rows))
    with settings.use_precision():
        prepared = FitPreparer(build_prior(), family, settings).prepare_fit(dataset)
        draws = jax.tree.map(
            lambda x: np.asarray(x)[WARMUP_STEP_COUNT:], run_chains(prepared.model)
        )
    is_column = draws.active_indices[..., None] == np.arange(2)
    name = PARAMETER_NAMES.get(case.family)
    statistics = np.dstack(
        [
            is_column.sum(2),
            (is_column * draws.beta[..., None]).sum(2),
            draws.intercept + prepared.standardization.y_mean,
            np.log(draws.sigma2) / 2,
            draws.extras[name] ** -0.5 if name else 0 * draws.sigma2,
        ]
    ).mean(0)
    expected = integrate_posterior(case.family, X, y, rows, 2**12)
    standard_error = stats.sem(statistics)
    assert standard_error.max() < 0.025
    np.testing.assert_array_less(np.abs(statistics.mean(0) - expected), 4.5 * standard_error + 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["counts", "trials", "student t", "censored"])
def test_step_traces_in_float32_with_missing_values_and_groups(name):
    case = CASES[name]
    X, y, rows = case.simulate()
    X = np.column_stack([X, np.where(IS_FIRST_ROW, np.nan, X[::-1, 0])])
    family, settings = (
        get_family(case.family, rows),
        validate_settings(0.01, *[None] * 4, "float32"),
    )
    dataset = prepare_dataset(X, y, family=family, groups=list("aab"), row_inputs=RowInputs(**rows))
    with settings.use_precision():
        prepared = FitPreparer(None, family, settings).prepare_fit(dataset)
        draws = run_chains.eval_shape(prepared.model)
    dtypes = {name: values.dtype for name, values in draws.extras.items()}
    assert dtypes == dict.fromkeys(family.parameter_names, np.float32)
    assert isinstance(prepared.prior.slab.base, dist.StudentT) == (name != "student t")


def build_posterior(case, X, y, rows, draw_count=300):
    """Return a result with synthetic draws, its linear predictors, sigma and its parameter."""
    rng, family, shape = np.random.default_rng(0), get_family(case.family), (1, draw_count)
    beta, intercept = (
        rng.normal(case.beta, 0.1, (*shape, 2)),
        rng.normal(case.intercept, 0.1, shape),
    )
    sigma = rng.uniform(0.8, 1.2, shape) ** family.has_noise_variance
    parameter, index = rng.uniform(2, 6, shape), np.broadcast_to(np.arange(2), beta.shape)
    extras = dict.fromkeys(family.parameter_names, parameter)
    post = jss.Posterior.from_fit(
        prepare_dataset(X, y, family=family, row_inputs=RowInputs(**rows)),
        Draws(2, index, beta, intercept, sigma**2, extras=extras),
        prior=build_prior(),
        **{"pip": np.ones(2), "pip_mcse": np.zeros(2), "converged": True, "kernel": "synthetic"},
        **{"coef": beta.mean((0, 1)), "intercept": intercept.mean(), "sigma": sigma.mean()},
    )
    return post, intercept.T + beta[0] @ X.T, sigma.T, parameter.T


@for_each_case
def test_saved_result_predicts_and_scores_like_scipy(case, tmp_path):
    X, y, rows = case.simulate()
    post, eta, sigma, parameter = build_posterior(case, X, y, rows)
    post.save(tmp_path / "fit.npz", include_data=True)
    post = jss.load(tmp_path / "fit.npz")
    np.testing.assert_allclose(
        post.to_arviz()["log_likelihood"]["y"][0],
        compute_reference_log_density(case.family, y, eta, sigma, parameter, rows),
        rtol=1e-7,
    )
    assert all(word in repr(post) for word in (*rows, PARAMETER_NAMES.get(case.family, "")))
    rows.pop("censored", None)
    reference = build_reference(case.family, eta, sigma, parameter, rows)
    np.testing.assert_allclose(post.predict(X, **rows), reference.mean().mean(0))
    bounds = post.predict_interval(X, 0.9, **rows)
    step, tolerance = hasattr(reference.dist, "pmf"), 4.5 * np.sqrt(0.05 * 0.95 / 8000)
    for bound, level in zip(bounds.T, (0.05, 0.95), strict=True):
        assert (reference.cdf(bound - step).mean(0) < level + tolerance).all()
        assert (reference.cdf(bound).mean(0) > level - tolerance).all()
    last_row = {name: values[-1] for name, values in rows.items()}
    np.testing.assert_allclose(post.predict_interval(X[-1], 0.9, **last_row)[0], bounds[-1])


@for_each_case
@pytest.mark.parametrize("eta_std", [0.01, 0.5, 3.0])
def test_normal_error_in_predictor_matches_a_fine_grid(case, eta_std):
    _, y, rows = case.simulate()
    rows.pop("offset", None)
    y[0] += 30 * (case.family == "student_t")  # an outlier
    errors, spacing = np.linspace(-9, 9, 4001, retstep=True)
    eta = case.intercept + eta_std * errors[:, None]
    for parameter in (1.0, 40.0):
        log_density = compute_reference_log_density(case.family, y, eta, 1.0, parameter, rows)
        is_resolved = np.argmax(log_density.T + stats.norm.logpdf(errors), 1) // 500 % 7 > 0
        expected = logsumexp(log_density.T + stats.norm.logpdf(errors), 1) + np.log(spacing)
        family = get_family(case.family).bind({"dispersion": parameter, "df": parameter, **rows})
        actual = family.compute_log_likelihood(y, np.full(len(y), case.intercept), eta_std**2, 1.0)
        assert is_resolved.any()
        np.testing.assert_allclose(actual[is_resolved], expected[is_resolved], atol=2e-3)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (0 * COUNTS, {"family": "negative_binomial"}, r"y is constant \(every value is 0\)"),
        (-COUNTS, {"family": "negative_binomial"}, r"integer in \[0, 1e9\], got -1.0 in row 1"),
        (COUNTS / 2, {"family": "negative_binomial"}, "y must be an integer.*got 0.5 in row 1"),
        (COUNTS * 1e9, {"family": "negative_binomial"}, "y must be an integer.* in row 2"),
        (COUNTS, {"family": "binomial"}, "4 classes.*pass trials"),
        (COUNTS, {"family": "binomial", "trials": 2}, "y must be <= trials, got 3.0 in row 3"),
        (COUNTS, {"family": "binomial", "trials": 3.5}, "trials must be an integer"),
        (COUNTS, {"family": "binomial", "trials": COUNTS}, "y / trials is constant"),
        (COUNTS, {"censored": COUNTS}, "censored must be True or False.*got 2.0 in row 2"),
        (COUNTS, {"censored": ~IS_FIRST_ROW}, "at least 3 rows uncensored.*got 1 of 40"),
        (COUNTS, {"censored": COUNTS > 0}, "2 distinct values of y, got 10 of 40 rows with 1"),
        (COUNTS, {"family": "student_t", "censored": False}, "censored cannot be combined"),
        (COUNTS // 3, {"family": "student_t"}, "got 30 of 40 values equal to 0"),
        (
            3 * (X[:, 0] > 0),
            {
                "family": "binomial",
                "trials": 3,
                "prior": build_prior().replace_parts(slab=dist.Cauchy(0.0, 1.0)),
            },
            "perfectly separated by 'x0'",
        ),
    ],
)
def test_invalid_response_raises(y, options, message):
    with pytest.raises(ValueError, match=message):
        jss.fit(X, y, **options)


def test_command_line_predicts_with_offset_and_trials(tmp_path, capsys):
    X, y, rows = CASES["trials"].simulate()
    post, *_ = build_posterior(CASES["trials"], X, y, rows)
    post.save(tmp_path / "fit.npz")
    table = pd.DataFrame({"a": X[:, 0], "t": rows["trials"], "b": X[:, 1], "o": rows["offset"]})
    table.assign(y=y).to_csv(tmp_path / "train.csv", index=False)
    table.to_csv(tmp_path / "new.csv", index=False)
    paths = [str(tmp_path / name) for name in ("fit.npz", "new.csv", "out.csv", "train.csv")]
    options = ["--offset", "o", "--trials", "t"]
    assert main(["predict", *paths[:2], *options, "--interval", "0.8", "--out", paths[2]]) == 0
    expected = np.column_stack([post.predict(X, **rows), post.predict_interval(X, 0.8, **rows)])
    np.testing.assert_allclose(pd.read_csv(paths[2]), expected)
    assert main(["fit", paths[3], "--response", "y", *options]) == 1
    assert "trials cannot be combined with family='gaussian'" in capsys.readouterr().err


def test_simulated_row_inputs_describe_the_response():
    settings = {"n": 4000, "p": 1, "beta": [0], "max_offset": 2.0}
    design = jss.simulate.Design(**settings, family="binomial", trials=20)
    y = design.simulate().y
    reference = build_reference("binomial", 0, 1, None, design.get_row_inputs(y))
    residuals = (y - reference.mean()) / reference.std()
    assert abs(np.mean(residuals**2) - 1) < 4.5 * stats.sem(residuals**2)

    design = jss.simulate.Design(**settings, censor_at=4.1, cluster_size=2, cluster_sd=2.0)
    y = design.simulate().y
    rows = design.get_row_inputs(y)
    probability = stats.norm.sf(4.1, rows["offset"], np.sqrt(5)).mean()
    assert y.max() == np.float32(4.1) and abs(rows["censored"].mean() - probability) < 0.02
    assert np.corrcoef((y - rows["offset"]).reshape(-1, 2).T)[0, 1] > 0.7  # 0.8 without censoring
    with pytest.raises(ValueError, match="Data with censored require method='bayes', got 'scad'"):
        jss.Study(data={"n": 50, "p": 8, "censor_at": 1.0}, fit={"method": "scad"}, replicates=1)


def test_outlier_does_not_raise_the_floor_of_the_residual_sum_of_squares():
    """The rounding error of a float32 1e7 is about 1, which is the size of the noise."""
    X, y = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    y[0], family = 1e7, get_family("student_t")
    settings = validate_settings(0.01, *[None] * 4, "float64")
    with settings.use_precision():
        fit = FitPreparer(None, family, settings).prepare_fit(prepare_dataset(X, y, family=family))
    assert 0 < fit.model.kernel.rss_floor < 1e-9
