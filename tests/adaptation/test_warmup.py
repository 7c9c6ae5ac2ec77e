"""The stationarity test that ends an automatic warm-up."""

import numpy as np

from jspikeslab.adaptation.warmup import has_no_drift


def test_has_no_drift_accepts_noise_and_rejects_mean_shift():
    noise = np.random.default_rng(0).normal(size=(2, 16)) * [[0.01], [0.3]]
    assert has_no_drift(noise)
    assert not has_no_drift(noise - [[0.03], [0]]) and not has_no_drift(noise - [[0], [1]])


def test_drift_of_a_further_parameter_extends_the_warmup():
    noise = np.tile([-0.1, 0.1], (3, 8))
    assert has_no_drift(noise)
    assert not has_no_drift(noise + np.array([0, 0, 0.5])[:, None])
