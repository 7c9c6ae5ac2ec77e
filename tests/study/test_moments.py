"""Streaming moments against pandas."""

import numpy as np
import pandas as pd
from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.study.moments import RunningMoments


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.floats(-10, 10) | st.just(np.nan), min_size=1), min_size=1))
def test_running_moments_match_those_of_the_concatenated_chunks(chunks):
    moments = RunningMoments(group_count=1, score_count=1)
    for chunk in chunks:
        moments.add_rows(0, 1e6 + np.array(chunk)[:, None])
    values = 1e6 + pd.Series(np.concatenate(chunks))
    actual = np.ravel(moments.compute_estimates())
    np.testing.assert_allclose(actual, [values.mean(), values.sem()], rtol=0, atol=1e-7)
