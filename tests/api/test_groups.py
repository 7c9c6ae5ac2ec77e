"""Groups and factors through the public interfaces."""

import jax
import matplotlib.pyplot as plt
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspikeslab as jss
from jspikeslab.api.preparation import FitPreparer
from jspikeslab.data import grouping
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.execution.settings import validate_settings
from jspikeslab.families.registry import get_family
from jspikeslab.sklearn import SpikeSlabRegressor

LEVELS = list("abcdefghijkl")


def make_frame(levels=LEVELS, n=300, shift=2.0):
    """Return a frame whose factor `site` has its level "a" shifted by `shift` sigma, and y."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 3)), columns=["dose", "age", "noise"])
    frame["site"] = pd.Categorical(rng.choice(LEVELS, n), levels)
    frame["sex"] = rng.choice(["f", "m"], n)
    return frame, frame.dose + shift * (frame.site == "a") + rng.normal(size=n)


def prepare_fit(X, y, prior=None, **options):
    run_settings = validate_settings(0.01, None, None, None, None, "float64")
    with run_settings.use_precision():
        preparer = FitPreparer(prior, get_family("gaussian"), run_settings)
        return preparer.prepare_fit(prepare_dataset(X, y, **options))


@pytest.fixture(scope="module")
def post():
    return jss.fit(*make_frame())


@pytest.mark.slow
def test_factor_posterior_does_not_depend_on_level_order():
    post = jss.fit(*make_frame(shift=1.2))
    frame, y = make_frame(LEVELS[::-1], shift=1.2)
    other = jss.fit(frame, y, seed=1)
    assert list(post.group_pip.index) == ["dose", "age", "noise", "site", "sex"]
    assert post.names[3] == "site[b]" and other.names[3] == "site[k]"
    np.testing.assert_array_less(
        np.abs(post.pip - other.pip), 5 * np.hypot(post.pip_mcse, other.pip_mcse) + 1e-3
    )
    np.testing.assert_allclose(post.predict(frame), other.predict(frame), atol=0.06)
    one_level = frame[frame.site == "c"]
    np.testing.assert_allclose(
        post.predict(one_level.iloc[:, ::-1]), post.predict(frame)[one_level.index]
    )
    assert 0.2 < post.group_pip["site"] < 0.99 and (post.coef[3:14] < 0).all()


@pytest.mark.slow
def test_summaries_count_a_factor_once(post, tmp_path):
    post.save(tmp_path / "fit.npz")
    for result in (post, jss.load(tmp_path / "fit.npz")):
        assert result.group_pip.equals(post.group_pip)
        assert (result.pip[3:14] == result.group_pip["site"]).all()
        xi = result.draws("xi")
        assert (result.draws("size") == xi[..., [0, 1, 2, 3, 14]].sum(2)).all()
        assert result.top_models(1)["size"][0] == 2
        for selected in (result.select(), result.select("map"), result.select(fdr=0.2)):
            assert selected.tolist() == [0, *range(3, 14)]
        sets = result.credible_sets()
        assert [(s.members, len(s.variables)) for s in sets] == [(("dose",), 1), (("site",), 11)]
        assert result.summary().group["site[c]"] == "site"
        assert "15 variables in 5 groups" in repr(result)
    figure = post.plot()
    figure.savefig(tmp_path / "overview.png")
    assert {"site", "dose"} <= {label.get_text() for label in figure.axes[2].get_yticklabels()}
    plt.close(figure)


@pytest.mark.slow
def test_estimator_passes_groups(post):
    frame, y = make_frame()
    estimator = SpikeSlabRegressor(groups=["d", "a", "n", "site", "sex"]).fit(frame, y)
    assert list(estimator.posterior_.group_pip.index[:3]) == ["d", "a", "n"]
    np.testing.assert_allclose(estimator.feature_importances_, post.group_pip)


@pytest.mark.slow
def test_study_selects_and_scores_a_group_as_one_variable(tmp_path):
    data = {"n": 300, "p": 15, "beta": [1, 0, 0, 0, 0, 1]}
    study = jss.Study(replicates=2, data=data, fit={"groups": [0, 1, 2, *[3] * 11, 4]})
    table = study.run(tmp_path).table
    assert table.true_discoveries.tolist() == [2, 2] and table.false_discoveries.tolist() == [0, 0]
    assert (table.true_model_mass > 0.5).all() and (table.model_size < 3).all()


@pytest.mark.parametrize(
    "prior",
    [
        jss.SpikeSlab(jss.IIDBernoulli(15, 0.1)),
        jss.presets.narisetty_he,
        lambda n, p: jss.SpikeSlab(jss.IIDBernoulli(p, 0.1), slab=dist.Normal(0.0, np.ones(15))),
    ],
    ids=["built for the columns", "continuous spike", "scale for each column"],
)
def test_column_priors_select_each_dummy_variable(prior):
    fit = prepare_fit(*make_frame(), prior)
    assert fit.prior.p == 15 and not fit.has_groups


def test_labelled_priors_and_groups_are_matched_by_label():
    frame, y = make_frame()
    groups = {"sex": "person", "site": "site", "noise": "noise", "age": "person", "dose": "dose"}
    probabilities = pd.Series({"site": 0.5, "noise": 0.1, "dose": 0.2, "person": 0.3})
    scales = pd.Series({"person": 1.0, "dose": 2.0, "site": 3.0, "noise": 4.0})
    prior = jss.SpikeSlab(jss.IIDBernoulli(4, probabilities), slab=dist.Normal(0.0, scales))
    model, columns = prepare_fit(frame, y, prior, groups=groups).model, [0, 1, 2, 5, 14]
    np.testing.assert_allclose(
        np.exp(model.log_odds[columns]), [1 / 4, 3 / 7, 1 / 9, 1, 3 / 7], 1e-6
    )
    assert model.kernel.slab.scale[columns].tolist() == [2, 1, 4, 3, 1]


def test_always_forces_a_whole_group_even_if_it_is_rank_deficient():
    frame, y = make_frame()
    X = pd.get_dummies(frame, columns=["site"]).drop(columns="sex")
    fit = prepare_fit(X, y, groups=[0, 1, 2] + [3] * 12, always="site_c")
    assert fit.dataset.always.tolist() == list(range(3, 15))
    assert fit.partition.forced_indices.tolist() == list(range(3, 14)) and fit.prior.p == 3


def test_factor_that_always_partly_determines_is_not_a_group():
    frame, y = make_frame()
    frame["region"] = np.where(frame.site.isin(list("abc")), "north", "south")
    assert prepare_fit(frame, y, always="region").prior.p == 15
    with pytest.raises(ValueError, match="group 'site' is collinear with the always"):
        prepare_fit(frame, y, always="region", groups=list(frame.columns))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": [0, 1]}, r"one label for each column of X \(5, or 15"),
        ({"groups": [0, None, 1, 2, 3]}, "got none for 'age'"),
        ({"groups": [[0, 1], [2], [3], [4], [5]]}, "one scalar label"),
        ({"groups": {"dose": 0}}, "different labels"),
        ({"groups": range(5), "prior": jss.presets.narisetty_he}, "requires a Dirac spike"),
        ({"groups": range(5), "prior": jss.SpikeSlab(jss.IIDBernoulli(15, 0.1))}, "5 groups"),
        ({"expected_size": 6}, r"groups=range\(15\)"),
    ],
)
def test_invalid_groups_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jss.fit(*make_frame(), **options)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 4), min_size=6, max_size=14), st.integers(0, 99), st.booleans())
def test_basis_is_orthonormal_and_preserves_the_predictor(labels, seed, is_tall):
    rng, labels = np.random.default_rng(seed), np.array(labels)
    n, p = 300 if is_tall else 40, len(labels)
    X, weights = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)), rng.uniform(0.5, 2, n)
    X[:, 0], X[:, 2] = 7, 3 * X[:, 1]
    fit = prepare_fit(X, rng.normal(size=n), groups=labels, weights=weights)
    columns = fit.model.design.get_weighted_columns(np.arange(p))
    gram, is_used = columns @ columns.T / weights.sum(), fit.model.log_odds[:p] > -np.inf
    assert is_used.sum() == p - 1 - (labels[1] == labels[2])
    np.testing.assert_allclose(gram * (labels[:, None] == labels), np.diag(is_used), atol=1e-9)
    beta = rng.normal(size=p) * is_used
    coef = fit.model.kernel.groups.basis.convert_coefficients(np.arange(p), beta)
    predictor = fit.dataset.standardize_columns() @ coef
    np.testing.assert_allclose(np.square(beta @ columns).sum(), weights @ predictor**2)


def test_imputed_values_are_read_in_the_basis_of_their_group():
    frame, y = make_frame(n=100)
    frame.loc[:9, "site"], frame.loc[5:19, "age"], frame.loc[3, "noise"] = np.nan, np.nan, np.nan
    groups, indices = ["a", "a", "n", "site", "sex"], np.arange(15)
    grouped = prepare_fit(frame, y, groups=groups).model
    plain = prepare_fit(frame, y, groups=range(15)).model
    latent = plain.augmentation.init(plain.design)
    values = np.append(np.random.default_rng(1).normal(size=len(latent.values) - 1), 0)
    with jax.enable_x64(True):
        actual, columns = (
            model.augmentation.condition_design(
                latent._replace(values=values), model.design
            ).get_standardized_columns(indices)
            for model in (grouped, plain)
        )
    transform = grouped.kernel.groups.basis.get_weights(indices[:, None], indices)
    np.testing.assert_allclose(actual, transform @ np.asarray(columns), atol=1e-10)


def test_size_limit_rejects_a_group_and_splits_a_factor(monkeypatch):
    monkeypatch.setattr(grouping, "MAX_GROUP_SIZE", 10)
    assert prepare_fit(*make_frame()).prior.p == 15
    with pytest.raises(ValueError, match="at most 10 columns, got 11 with the label 3"):
        prepare_fit(*make_frame(), groups=range(5))
