"""Partial centring gives the generalised least-squares cross-products, with padding anywhere."""

import sys
from types import ModuleType

import jax
import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.data.arrays import is_pandas
from jspikeslab.data.cluster_design import ClusterDesign, ClusterIndex, sum_by_scan

PADDED_ROW_COUNT = 24


def draw_clusters(seed):
    """Return unsorted codes of unequal frequencies, and padded weights and values."""
    rng = np.random.default_rng(seed)
    n = rng.integers(3, PADDED_ROW_COUNT + 1)
    codes = np.unique(rng.geometric(0.25, n), return_inverse=True)[1]
    weight = rng.lognormal(size=PADDED_ROW_COUNT) * (np.arange(PADDED_ROW_COUNT) < n)
    return codes, weight, rng.normal(size=(3, PADDED_ROW_COUNT))


@jax.enable_x64(True)
def test_partial_centring_matches_the_dense_covariance():
    center_partially = jax.jit(ClusterDesign.center_partially)
    for seed, ratio in enumerate(np.geomspace(1e-6, 1e5, 30)):
        codes, weight, values = draw_clusters(seed)
        n, index = len(codes), ClusterIndex.from_codes(codes, PADDED_ROW_COUNT)
        centered = np.asarray(center_partially(ClusterDesign(index, ratio), values, weight))
        precision = np.linalg.inv(np.diag(1 / weight[:n]) + ratio * (codes[:, None] == codes))
        precision -= np.outer(precision.sum(0), precision.sum(0)) / precision.sum()
        expected = values[:, :n] @ precision @ values[:, :n].T
        np.testing.assert_allclose(centered * weight @ centered.T, expected, atol=1e-7)


def test_accelerator_sums_match_numpy():
    for seed in range(30):
        codes, weight, values = draw_clusters(seed)
        index, rows = ClusterIndex.from_codes(codes, PADDED_ROW_COUNT), (values * weight).T
        expected = np.zeros((len(index.last_position), len(values)))
        np.add.at(expected, codes, rows[: len(codes)])
        np.testing.assert_allclose(sum_by_scan(index, rows), expected, atol=1e-5)


@pytest.mark.parametrize("platform", ["cpu", "cuda", "tpu"])
def test_only_a_cpu_uses_a_scatter_add(platform):
    codes, _, values = draw_clusters(0)
    index = ClusterIndex.from_codes(codes, PADDED_ROW_COUNT)
    exported = jax.export.export(jax.jit(ClusterIndex.sum_rows), platforms=[platform])
    assert ("stablehlo.scatter" in exported(index, values).mlir_module()) == (platform == "cpu")


ROWS = np.arange(12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clusters": ["a"] * 12}, "at least 2 distinct labels, got only 'a'"),
        ({"clusters": ROWS}, "12 clusters of one row each"),
        ({"clusters": ROWS, "y": ROWS % 2, "family": "binomial"}, "12 clusters of one row each"),
        ({"y": ROWS // 3 / 10}, "y is constant within each of the 4 clusters"),
        ({"clusters": [None, *"aabbccddeef"]}, "clusters must be a label, got '' in row 0"),
        ({"prior": jss.SpikeSlab(jss.Complexity(2), slab=jss.GPrior(12))}, "with a GPrior slab"),
    ],
)
def test_unusable_clusters_raise(options, message):
    rng = np.random.default_rng(0)
    defaults = {"X": rng.normal(size=(12, 2)), "y": rng.normal(size=12), "clusters": ROWS // 3}
    with pytest.raises(ValueError, match=message):
        jss.fit(**defaults | options)


def test_arrays_are_read_while_another_thread_imports_pandas_for_the_labels(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", ModuleType("pandas"))
    assert not is_pandas(np.zeros(3))
