"""The default chunk size."""

import pytest

import jspikeslab as jss
from jspikeslab.study.plan import Hardware


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "p", "core_count", "expected"),
    [(100, 200, 2, 64), (1000, 50_000, 4, 4), (1000, 50_000, 128, 10), (1000, 10**6, 8, 1)],
)
def test_chunk_size_occupies_all_cores_within_the_memory_limit(n, p, core_count, expected):
    [setting] = jss.Study(replicates=1, data=dict(n=n, p=p))._settings
    hardware = Hardware(has_accelerator=False, device_count=core_count)
    assert hardware.get_chunk_size(setting) == expected
