"""The limits on the missing values of a data set."""

import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.missing import indices
from tests.helpers.incomplete_data import make_mixed_table


def test_unobserved_column_and_too_many_missing_values_raise(monkeypatch):
    _, incomplete, y = make_mixed_table()
    with pytest.raises(ValueError, match="'proxy' of X has no observed value"):
        jss.fit(incomplete.assign(proxy=np.nan), y)
    monkeypatch.setattr(indices, "MAX_MISSING_VALUES", 10)
    with pytest.raises(ValueError, match=r"at most 10 missing values, got \d+"):
        jss.fit(incomplete, y)
