"""The accumulator's scatter-adds, compared with explicit loops."""

import jax
import numpy as np
import pytest

from jspikeslab.core.compilation import bounded_jit
from jspikeslab.inference.accumulator import accumulate_window, init_accumulator
from jspikeslab.inference.window import advance_chains
from tests.helpers import exact_posteriors
from tests.helpers.loop_helpers import CHAIN_COUNT, build_model, init_run

pytestmark = pytest.mark.slow


@jax.enable_x64(True)
def test_accumulate_window_matches_loop_over_steps_and_columns():
    X, y = exact_posteriors.make_data(30, 130, correlation=0.3, signal=0.7)
    model = build_model(X, y, None)  # the generic kernel, which also reports `entry_coef_sum`
    state, _ = init_run(model, capacity=16, num_warmup=0)
    tuning, p = state.tuning, model.design.p
    window = bounded_jit(advance_chains)(state.chains, model, tuning, np.int32(9), max_length=9)
    trace = jax.device_get(window.trace)
    columns = np.sort(np.where(trace.working_indices < p, trace.working_indices, np.nan))
    assert (np.diff(columns) == 0).any()  # some column was proposed twice

    expected = np.zeros((CHAIN_COUNT, p + 1, 6))
    for chain, step in np.ndindex(CHAIN_COUNT, 7):  # the last 2 steps must be ignored
        info = jax.tree.map(lambda x, at=(chain, step): x[at], trace)
        weight = tuning.duration * info.importance_weight
        for field, values in enumerate([*info.statistics[2:5], weight]):
            np.add.at(expected[chain, :, field], info.working_indices, values)
        np.add.at(expected[chain, :, 4], info.draw.active_indices, info.mean)
        np.add.at(expected[chain, :, 5], info.draw.active_indices, 1)
    auxiliary_indices = np.setdiff1d(np.arange(p), tuning.screened.indices)
    assert expected[:, auxiliary_indices].any((0, 1)).all()  # every field is exercised
    actual = bounded_jit(accumulate_window)(
        init_accumulator(model, CHAIN_COUNT), model, tuning, trace, np.int32(7), np.int32(1)
    )
    assert not np.any(actual.column_table[0])
    np.testing.assert_allclose(actual.column_table[1], expected[:, :p], rtol=1e-6, atol=1e-12)
    np.testing.assert_allclose(actual.scalars.sigma[1], np.sqrt(trace.draw.sigma2[:, :7]).sum(1))
