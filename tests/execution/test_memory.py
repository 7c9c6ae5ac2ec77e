"""Memory estimates: errors for fits that exceed the available memory, and chunk sizes."""

import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.execution import memory
from tests.helpers import exact_posteriors

X, y = exact_posteriors.make_data(40, 10)


def test_excessive_num_samples_raises_memory_error():
    with pytest.raises(MemoryError, match=r"requires about 6,144,000\.0 GB.*lower num_samples"):
        jss.fit(X, y, num_chains=16, num_samples=10**12)


def test_memory_error_names_largest_allocation(monkeypatch):
    monkeypatch.setattr(memory, "get_free_bytes", lambda: 1e9)
    genotypes = np.random.default_rng(0).integers(3, size=(6000, 3100), dtype=np.int8)
    with pytest.raises(MemoryError, match=r"1\.0 GB are available.*use a Dirac spike"):
        jss.fit(genotypes, genotypes[:, 0], jss.presets.narisetty_he)


def test_column_count_above_maximum_raises(monkeypatch):
    monkeypatch.setattr(memory, "MAX_COLUMNS", 9)
    with pytest.raises(ValueError, match="X must have at most 9 columns, got 10"):
        jss.fit(X, y)


@pytest.mark.parametrize(
    ("device_bytes", "element_count", "expected"),
    [(60e9, 20_000, 3334), (60e9, 50_000_000, 5), (None, 20_000, 3334), (None, 10**9, 1)],
)
def test_chunk_size_depends_on_device_memory(device_bytes, element_count, expected, monkeypatch):
    monkeypatch.setattr(memory, "get_platform", lambda: "gpu")
    monkeypatch.setattr(memory, "get_devices", lambda: [None])
    monkeypatch.setattr(memory, "get_device_memory", lambda: device_bytes)
    assert memory.get_chunk_size(element_count, dataset_count=10_000) == expected
