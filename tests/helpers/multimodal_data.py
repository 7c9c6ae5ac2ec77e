"""Data whose dominant model is not reachable by single-column additions."""

import numpy as np


def shuffle_columns(rng, X, y, true_size):
    """Return X with permuted columns, y, and the new indices of the first `true_size` columns."""
    order = rng.permutation(X.shape[1])
    return X[:, order], y, np.flatnonzero(order < true_size).tolist()


def make_masked_set(n, p, size, seed, gap=0.1, effect=2.0, proxy_noise=None):
    """Return X, y and the true indices of `size` columns that predict y only jointly.

    One column is the scaled sum of the `size - 1` others plus `gap` times the signal.
    With `proxy_noise`, a further column is a noisy copy of the signal.
    """
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    signal = X[:, 0] / X[:, 0].std()
    X[:, 0] = X[:, 1:size].sum(1) / np.sqrt(size - 1) + gap * signal
    if proxy_noise is not None:
        X[:, size] = signal + proxy_noise * X[:, size]
    return shuffle_columns(rng, X, effect * signal + rng.normal(size=n), size)


def make_equal_signals(n, p, size, seed):
    """Return X, y and the true indices: `size` independent columns with coefficients of +-3."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    y = X[:, :size] @ rng.choice([-3.0, 3.0], size) + rng.normal(size=n)
    return shuffle_columns(rng, X, y, size)
