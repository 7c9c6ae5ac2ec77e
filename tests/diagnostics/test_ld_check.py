"""`check_ld` and its model of the error in R."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.diagnostics import check_ld, plot_ld
from jspikeslab.diagnostics.ld_model import NOMINAL_RIDGE, LDError, LDModel
from tests.helpers.loci import make_ar1, negate, simulate_panel, simulate_z

N, P = 50_000, 100
R = make_ar1(P, 0.85)


def find_flipped(z, R):
    return np.flatnonzero(check_ld(z, R, N).flipped).tolist()


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.integers(0, 99), st.sampled_from([40, 400]), st.booleans())
def test_predictions_match_dense_conditional_distribution(seed, row_count, has_unequal_sizes):
    panel, u = simulate_panel(R, row_count, seed), simulate_z(R, {30: 15, 70: -20}, seed)
    fractions = np.random.default_rng(seed).uniform(0.9, 1, P) ** has_unequal_sizes
    model = LDModel(panel, fractions)
    fit = model.fit(u, N)
    scales = np.outer(model.noise_scales, model.noise_scales)
    scaled, identity = panel / scales, np.eye(P)
    projection = scaled @ np.linalg.pinv(scaled, 1e-10, hermitian=True)
    covariance = scaled + model.ridges[fit.grid_index] * projection
    covariance += model.backgrounds[fit.grid_index] * scaled @ scaled
    covariance = (fit.scale * covariance + fit.null_variance * (identity - projection)) * scales
    covariance += panel[:, fit.signals] * (1 + fit.effects**2) @ panel[fit.signals]
    precision = np.linalg.inv(covariance)
    mean, std = model.predict_from_others(u, fit)
    np.testing.assert_allclose(std, np.diag(precision) ** -0.5, rtol=1e-6)
    np.testing.assert_allclose(mean, u - precision @ u / np.diag(precision), atol=1e-5)


def test_whitened_regression_has_the_generalized_least_squares_cross_products():
    panel, r = simulate_panel(R, 40, 0), simulate_z(R, {30: 15}, 0)
    fractions = np.linspace(0.8, 1, P)
    weights = 1 + (1 / fractions - 1) / NOMINAL_RIDGE
    covariance = panel + 0.1 * np.diag(weights) + 0.3 * panel / weights @ panel
    X, y = LDModel(panel, fractions).whiten(r, LDError(1.0, 0.1, 0.3))
    expected = panel @ np.linalg.solve(covariance, np.column_stack([panel, r]))
    np.testing.assert_allclose(X.T @ np.column_stack([X, y]), expected, atol=1e-8)


@pytest.mark.parametrize("row_count", [200, 2000])
def test_estimated_inflation_matches_panel_size(row_count):
    """The error of a panel of m rows has the variance lambda' R lambda / m."""
    inflations = []
    for seed in range(10):
        model = LDModel(simulate_panel(R, row_count, seed), np.ones(P))
        fit = model.fit(simulate_z(R, {20: 50, 80: 50}, seed), 1e6)
        inflations.append(model.estimate_error(fit, 1e6, None).inflation)
    # The ridge accounts for part of the error, most of all in a small panel.
    assert 0.6 < np.mean(inflations) / (1 + 5000 / row_count) < 1.2


@pytest.mark.parametrize("flipped", [[], [50], [51], [47], [49, 52], [19, 48, 53]], ids=str)
@pytest.mark.parametrize("row_count", [None, 500, 60])
def test_flags_exactly_the_flipped_variables(flipped, row_count):
    ld = R if row_count is None else simulate_panel(R, row_count, 0)
    assert find_flipped(negate(simulate_z(R, {50: 14, 20: -12}, 0), flipped), ld) == flipped


@pytest.mark.parametrize(
    "effects", [{50: 40, 51: -40}, {49: 30, 50: -45, 51: 30}, {50: 30, 52: -30}]
)
def test_real_opposite_effects_are_not_flagged(effects):
    for seed in range(5):
        assert find_flipped(simulate_z(R, effects, seed), R) == []


def test_outlier_that_negation_does_not_repair_is_not_flagged():
    z = simulate_z(R, {50: 20}, 0)
    z[51] *= -0.5
    assert find_flipped(z, R) == []


@pytest.mark.parametrize("effect", [10, 100])
@pytest.mark.parametrize("row_count", [None, 500, 5000])
def test_squared_correlations_raise(effect, row_count):
    ld = R if row_count is None else simulate_panel(R, row_count, 0)
    with pytest.raises(ValueError, match=r"R and z disagree.*squared"):
        check_ld(simulate_z(R, {50: effect}, 0), ld**2, N)


def test_permuted_z_scores_raise():
    ld = make_ar1(300, 0.95)
    z = np.random.default_rng(0).permutation(simulate_z(ld, {50: 14}, 0))
    with pytest.raises(ValueError, match=r"R and z disagree.*same order"):
        check_ld(z, simulate_panel(ld, 500, 0), N)


def test_table_and_plot_name_variables_by_label():
    names = [f"$rs{j}$_" for j in range(P)]
    clean_z = simulate_z(R, {50: 14}, 0)
    z = pd.Series(negate(clean_z, [51]), names).mask(lambda z: z.index == names[3])
    table = check_ld(z[::-1], pd.DataFrame(R, names, names), N)
    assert table.index.tolist() == names and table.z.equals(z.rename_axis("variable"))
    assert table.iloc[3, :4].isna().all() and table.flip_log_ratio.idxmax() == names[51]
    assert abs(table.expected.iloc[51] - clean_z[51]) < 3 * table["std"].iloc[51] < 2
    figure = plot_ld(table)
    figure.draw_without_rendering()
    assert [text.get_text() for text in figure.axes[0].texts] == [names[51]]
    plt.close(figure)
