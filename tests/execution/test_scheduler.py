"""A single fit's independence of the core count, and its progress bar."""

import os
import sys

import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.execution import progress
from tests.helpers import exact_posteriors

X, y = exact_posteriors.make_data(60, 8)


@pytest.mark.slow
def test_draws_do_not_depend_on_os_cpu_count(monkeypatch):
    expected = jss.fit(X, y)
    monkeypatch.setattr(os, "cpu_count", lambda: 128)
    np.testing.assert_array_equal(jss.fit(X, y).draws("beta"), expected.draws("beta"))


@pytest.mark.slow
def test_fit_shows_progress_by_default_only_on_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "DISPLAY_DELAY_SECONDS", 0)
    jss.fit(X, y)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    jss.fit(X, y)
    assert "steps" in capsys.readouterr().err
