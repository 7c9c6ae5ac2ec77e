"""Labelled inputs are matched by label, or the call fails and names the difference."""

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest

import jspikeslab as jss
from jspikeslab.api.traced import build_traced_model
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.diagnostics import check_prior, contraction, muev
from jspikeslab.families.registry import get_family
from jspikeslab.kernels import model_builder
from jspikeslab.sklearn import SpikeSlabClassifier, SpikeSlabRegressor
from tests.helpers.synthetic_posteriors import sample_exact_posterior, simulate_regression

N, P = 60, 6
X, y = simulate_regression(N, P, beta=(0.4, -0.3))
FRAME, RESPONSE = pd.DataFrame(X, columns=list("abcdef")), pd.Series(y)
PROB, SCALE = np.linspace(0.05, 0.8, P), np.geomspace(0.1, 5, P)
PERMUTATION = [3, 0, 5, 1, 2, 4]
LABEL_KINDS = {
    "text": lambda size: pd.Index([f"s{index}" for index in range(size)]),
    "integer": lambda size: pd.Index(100 + 3 * np.arange(size)),
    "date": lambda size: pd.date_range("2020-01-01", periods=size),
}
parametrize_label_kinds = pytest.mark.parametrize(
    "make_index", LABEL_KINDS.values(), ids=LABEL_KINDS
)


def make_prior(prob=PROB, scale=SCALE):
    """Return a prior that is enumerated, so that results compare exactly."""
    return jss.SpikeSlab(jss.IIDBernoulli(len(prob), prob), slab=dist.Normal(0.0, scale))


def fit_batch_of_one(X, y):
    raise ValueError(jss.fit_many(X, [y])[0].reason)


ROW_INTERFACES = {
    "fit": jss.fit,
    "fit_many": fit_batch_of_one,
    "fit_sias": jss.fit_sias,
    "fit_penalized": jss.fit_penalized,
    "sample": lambda X, y: jss.sample(jax.random.key(0), X, y),
    "gibbs_block": lambda X, y: jss.gibbs_block(
        jss.SpikeSlab(jss.IIDBernoulli(P, 0.2), variance=dist.InverseGamma(2, 1)), X, y, dict.get
    ),
    "regressor": lambda X, y: SpikeSlabRegressor().fit(X, y),
    "classifier": lambda X, y: SpikeSlabClassifier().fit(X, y > 3),
    "simulator": lambda X, y: jss.Study(
        replicates=1, data={"simulator": lambda key: (X, y, np.ones(P))}
    ),
}


@pytest.mark.filterwarnings("ignore:1 of 1 data sets failed")
@pytest.mark.parametrize("interface", ROW_INTERFACES)
def test_different_row_labels_raise_in_every_interface(interface):
    with pytest.raises(ValueError, match="only X has 57; only y has 3"):
        ROW_INTERFACES[interface](FRAME.drop(3), RESPONSE.drop(57))


@parametrize_label_kinds
def test_rows_require_equal_labels_in_the_same_order(make_index):
    frame, response = FRAME.set_axis(make_index(N)), RESPONSE.set_axis(make_index(N))
    np.testing.assert_array_equal(prepare_dataset(frame, response, weights=response**2).y, y)
    with pytest.raises(ValueError, match="X and y have different labels"):
        prepare_dataset(frame[1:], response[:-1])
    with pytest.raises(ValueError, match="X and weights have the same labels in different orders"):
        prepare_dataset(frame, response, weights=response[::-1] ** 2)
    with pytest.raises(ValueError, match="weights and y have different labels"):
        prepare_dataset(X[1:], response[1:], weights=response[:-1] ** 2)
    with pytest.raises(ValueError, match="X_new and weights have different labels"):
        sample_exact_posterior(X, y, draw_count=8).predict_interval(
            frame[:3], weights=response[1:4] ** 2
        )


def test_duplicate_row_labels_require_the_same_order():
    index = np.arange(N) // 2
    assert prepare_dataset(FRAME.set_axis(index), RESPONSE.set_axis(index)).n == N
    with pytest.raises(ValueError, match="different orders"):
        prepare_dataset(FRAME.set_axis(index), RESPONSE.set_axis(np.roll(index, 1)))


def test_default_index_is_paired_by_position():
    response = RESPONSE.drop(3)
    dataset = prepare_dataset(FRAME.drop(3).reset_index(drop=True), response)
    np.testing.assert_array_equal(dataset.y, response)


@pytest.mark.slow
@parametrize_label_kinds
def test_prior_and_mask_follow_column_labels(make_index):
    columns = make_index(P)
    is_forced = np.arange(P) == 1
    prob = pd.Series(PROB, columns).iloc[PERMUTATION].drop(columns[1])
    prior = make_prior(prob, pd.Series(SCALE, columns).iloc[PERMUTATION])
    mask, frame = pd.Series(is_forced, columns).iloc[PERMUTATION], pd.DataFrame(X, columns=columns)
    expected = jss.fit(X, y, make_prior(PROB[~is_forced]), always=[1])
    for actual in (
        jss.fit(frame, y, prior, always=mask),
        *jss.fit_many(frame, [y], prior, always=mask),
    ):
        np.testing.assert_allclose(actual.pip, expected.pip, atol=1e-12)
        np.testing.assert_allclose(actual.coef, expected.coef, atol=1e-12)
        np.testing.assert_array_equal(actual.coef_interval(0.9, mask), actual.coef_interval(0.9, 1))
    assert prepare_dataset(frame, y, always=columns[[4]]).always.tolist() == [4]
    assert muev(frame, 2, mask).upper == muev(X, 2, [1]).upper


@pytest.mark.slow
def test_batch_does_not_stack_columns_in_different_orders():
    prior = make_prior(np.full(P, 0.3), 1.0)
    batch = jss.fit_many([FRAME, FRAME.iloc[:, PERMUTATION]], [y, y], prior)
    np.testing.assert_allclose(batch[1].pip, batch[0].pip[PERMUTATION], atol=1e-12)
    with pytest.raises(ValueError, match=r"Xs\[\d\] have the same labels in different orders"):
        _ = batch.pip
    assert jss.fit_many([FRAME, FRAME.add_prefix("new_")], [y, y], prior).pip.shape == (2, P)


def shuffle_by_label(values):
    return pd.Series(values, FRAME.columns).iloc[PERMUTATION]


LABELLED_PRIORS = {
    "Bernoulli": lambda wrap: jss.SpikeSlab(dist.Bernoulli(wrap(PROB))),
    "nested": lambda wrap: jss.SpikeSlab(
        jss.Complexity(P), slab=dist.TruncatedNormal(0.0, wrap(SCALE), low=0.0)
    ),
    "pair": lambda wrap: jss.SpikeSlab(
        jss.Complexity(P), dist.Normal(0.0, SCALE / 2), dist.Normal(0.0, wrap(SCALE))
    ),
    "preset": lambda wrap: jss.presets.george_mcculloch(N, P, se=wrap(SCALE)),
}


@pytest.mark.parametrize("name", LABELLED_PRIORS)
def test_hyperparameters_of_any_distribution_follow_labels(name):
    dataset, build_prior = prepare_dataset(FRAME, y), LABELLED_PRIORS[name]
    actual, _ = model_builder.resolve_prior(
        build_prior(shuffle_by_label),
        N,
        dataset.constant,
        dataset.always,
        get_family("gaussian"),
        dataset.schema,
    )
    expected = build_prior(np.asarray)
    np.testing.assert_equal(jax.tree.leaves(actual), jax.tree.leaves(expected))
    assert actual.is_gaussian_pair == expected.is_gaussian_pair


def test_labels_are_matched_when_the_prior_and_response_are_traced():
    @jax.jit
    def compute_log_odds(prior, y):
        return build_traced_model(FRAME, y, prior, get_family("gaussian"), None).model.log_odds

    actual = compute_log_odds(make_prior(shuffle_by_label(PROB), 1.0), y)
    np.testing.assert_allclose(actual, np.log(PROB / (1 - PROB)), atol=1e-5)


def test_factor_name_selects_all_its_dummies():
    frame = FRAME[["a", "b"]].assign(site=np.resize(list("xyz"), N))
    mask = pd.Series({"site": True, "b": False, "a": True})
    assert prepare_dataset(frame, y, always=mask).always.tolist() == [0, 2, 3]


def test_different_column_labels_raise():
    prob = shuffle_by_label(PROB).rename({"c": "g"})
    with pytest.raises(ValueError, match="only X has 'c'; only prob has 'g'"):
        jss.fit(FRAME, y, make_prior(prob))
    with pytest.raises(ValueError, match="only X has 'c'; only always has 'g'"):
        jss.fit(FRAME, y, always=prob > 0.5)
    with pytest.raises(ValueError, match="different orders"):
        jss.fit(X, y, make_prior(pd.Series(PROB)[::-1]))


@pytest.mark.slow
@pytest.mark.parametrize("make_index", [*LABEL_KINDS.values(), pd.RangeIndex])
def test_summary_statistics_follow_labels(make_index):
    index, r = make_index(P), np.corrcoef(X.T, y)[-1, :-1]
    z, R = r * np.sqrt((N - 2) / (1 - r**2)), np.corrcoef(X.T)
    expected = jss.fit_summary(z=z, R=R, n=N, prior=make_prior())
    z, R = pd.Series(z, index)[::-1], pd.DataFrame(R, index, index)
    prior = make_prior(pd.Series(PROB, index).iloc[PERMUTATION])
    actual = jss.fit_summary(z=z, R=R.iloc[PERMUTATION], n=N, prior=prior)
    np.testing.assert_allclose(actual.pip, expected.pip, atol=1e-12)
    assert actual.names == [str(label) for label in index]
    with pytest.raises(ValueError, match="different orders"):
        jss.fit_summary(z=z, R=R, n=N, names=actual.names[::-1])


@pytest.mark.slow
def test_true_coefficients_follow_labels():
    beta, post = np.array([0.4, -0.3, 0, 0, 0, 0]), jss.fit(FRAME, y, make_prior(scale=1.0))
    labelled = shuffle_by_label(beta)
    report = contraction(post, FRAME, dict(labelled), 1.0, work=0)
    assert report.support.tolist() == [0, 1]
    with pytest.raises(ValueError, match="only X has 'a'; only beta has 'g'"):
        contraction(post, FRAME, labelled.rename({"a": "g"}), 1.0)
    actual = check_prior(make_prior(pd.Series(PROB, FRAME.columns), 1.0), n=N, beta=labelled)
    assert pytest.approx(check_prior(make_prior(scale=1.0), n=N, beta=beta).A1) == actual.A1
    assert jss.simulate.Design(X=FRAME, beta=labelled).settings["beta"] == tuple(beta)


def test_study_aligns_its_prior_with_the_columns_of_its_frame():
    study = jss.Study(
        replicates=1, data={"X": FRAME, "s": 2}, prior=make_prior(shuffle_by_label(PROB), 1.0)
    )
    [setting] = study._settings
    np.testing.assert_array_equal(setting.method.keywords["prior"].model.prob, PROB)


@pytest.mark.slow
def test_estimator_matches_integer_column_labels_in_prediction():
    frame = FRAME.set_axis(LABEL_KINDS["integer"](P), axis=1)
    model = SpikeSlabRegressor(make_prior()).fit(frame, y)
    np.testing.assert_array_equal(model.predict(frame.iloc[:, PERMUTATION]), model.predict(frame))
