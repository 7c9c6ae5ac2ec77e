"""The scores and diagnostics of vectorised batches against those of single posteriors.

The tests share one padded shape, batch size, selection rule and level where they can, because each
new combination compiles the sampler or the metrics again.
"""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.study.scores import DIAGNOSTICS
from tests.helpers.studies import GENOTYPES, derive_fit_seed

pytestmark = pytest.mark.slow

AR1_DATA = dict(n=40, p=12, s=3, correlation="ar1")
BATCH_SIZE = 4
LEVEL = 0.9


def build_per_variable_prior(n, p):
    model = jss.IIDBernoulli(p, np.linspace(0.01, 0.1, p))
    return jss.SpikeSlab(model, slab=dist.Laplace(0.0, np.linspace(1, 2, p)), scale_by_sigma=False)


@pytest.mark.parametrize(
    ("data", "prior", "rule", "options"),
    [
        (AR1_DATA, jss.presets.default, "map", dict(pip_tol=0.005)),
        (dict(X=GENOTYPES), jss.presets.narisetty_he, "fdr", dict(pip_tol=0.005, always=[11])),
        (dict(n=40, p=12, sigma=0.5), build_per_variable_prior, "median", dict(pip_tol=0.05)),
    ],
    ids=["stacked X", "shared X and continuous spike", "per-variable prior"],
)
def test_batched_rows_equal_the_scores_of_each_posterior(tmp_path, data, prior, rule, options):
    data, options = data | dict(s=3, signal=0.6), options | dict(batch_size=BATCH_SIZE)
    fit = options | dict(select=rule)
    study = jss.Study(replicates=3, data=data, prior=prior, fit=fit, level=LEVEL)
    table = study.run(tmp_path).table
    datasets = [study.simulate(0, replicate) for replicate in range(3)]
    seeds = [derive_fit_seed(study, 0, replicate) for replicate in range(3)]
    Xs = data.get("X", [dataset.X for dataset in datasets])
    batch = jss.fit_many(Xs, [dataset.y for dataset in datasets], prior, seed=seeds, **options)
    for (_, row), dataset, post in zip(table.iterrows(), datasets, batch, strict=True):
        selected = np.setdiff1d(post.select(rule), post.always)
        lower, upper = post.coef_interval(LEVEL, dataset.support).T
        signals = dataset.beta[dataset.support]
        report = jss.diagnostics.contraction(
            post, dataset.X, dataset.beta, dataset.sigma, level=LEVEL
        )
        for name in ("lambda", "lambda_achieved", "M2_achieved", "M3_achieved", "r_n_achieved"):
            exact = getattr(report, f"{name}_upper")
            assert exact == getattr(report, f"{name}_lower")
            assert 0.3 * exact < row[f"{name}_lower"] <= exact * (1 + 1e-6), name
            assert exact * (1 - 1e-6) <= row[f"{name}_upper"] < 3 * exact, name
        names = [name for name in DIAGNOSTICS if not name.endswith(("_lower", "_upper"))]
        expected = {name: getattr(report, name) for name in (*names, "l2_error")} | dict(
            prediction_error=report.prediction_error,
            true_discoveries=np.isin(selected, dataset.support).sum(),
            false_discoveries=(~np.isin(selected, dataset.support)).sum(),
            true_model_mass=report.mass_true_model,
            coverage=np.mean((lower <= signals) & (signals <= upper)),
            interval_width=np.mean(upper - lower),
            model_size=post.pip.sum(),
            sigma_hat=post.sigma,
            max_pip_mcse=post.pip_mcse.max(),
        )
        assert row[list(expected)].to_dict() == pytest.approx(expected, rel=1e-6, nan_ok=True)


def test_resumed_batched_study_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    fit = dict(batch_size=BATCH_SIZE, pip_tol=0.005, select="map")
    study = jss.Study(replicates=7, data=AR1_DATA, fit=fit, level=LEVEL)
    expected = study.run(tmp_path / "uninterrupted", chunk_size=BATCH_SIZE).table
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("tqdm.std.tqdm.update", raise_interrupt)
        study.run(tmp_path / "resumed", chunk_size=BATCH_SIZE)
    assert len(jss.Study.load(tmp_path / "resumed").table) == BATCH_SIZE
    actual = study.run(tmp_path / "resumed", chunk_size=BATCH_SIZE).table
    pd.testing.assert_frame_equal(actual, expected, check_exact=True)


def test_untraceable_simulator_may_vary_its_shape_and_its_support(tmp_path):
    def simulate_data(key):
        rng = np.random.default_rng(np.asarray(jax.random.key_data(key)))
        X, beta = rng.normal(size=(rng.choice([40, 44]), 12)), np.zeros(12)
        beta[: rng.integers(3)] = 2.0
        return X, X @ beta + rng.normal(size=len(X)), beta, 1.0

    data, fit = dict(simulator=simulate_data), dict(batch_size=BATCH_SIZE, select="map")
    study = jss.Study(seed=17, replicates=8, data=data, fit=fit, level=LEVEL)
    datasets = [study.simulate(0, replicate) for replicate in range(8)]
    sizes, row_counts = np.transpose(
        [(len(dataset.support), len(dataset.y)) for dataset in datasets]
    )
    # One full batch of each shape, so that no other batch size compiles.
    assert sorted(row_counts) == [40] * BATCH_SIZE + [44] * BATCH_SIZE and len(set(sizes)) == 3
    table = study.run(tmp_path, chunk_size=8).table
    assert table.true_discoveries.tolist() == sizes.tolist()
    assert table.A1.notna().tolist() == (sizes > 0).tolist()
    np.testing.assert_allclose(table.epsilon_n, np.sqrt(sizes * np.log(12) / row_counts))


def test_accelerator_defaults_give_the_rows_of_an_explicit_batch_size(tmp_path, monkeypatch):
    """With an accelerator's defaults, X stays on the device and each chunk is a single batch."""
    keywords = dict(replicates=BATCH_SIZE, data=AR1_DATA, level=LEVEL)
    fit = dict(pip_tol=0.05, select="map")
    explicit_study = jss.Study(**keywords, fit=fit | {"batch_size": BATCH_SIZE})
    expected = explicit_study.run(tmp_path / "explicit").table
    for module in ("simulate.simulator", "execution.memory", "execution.attempts", "study.plan"):
        monkeypatch.setattr(f"jspikeslab.{module}.get_platform", lambda: "gpu")
    actual = jss.Study(**keywords, fit=fit).run(tmp_path / "default").table
    pd.testing.assert_frame_equal(actual, expected.drop(columns="batch_size"), check_exact=True)
