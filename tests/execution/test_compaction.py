"""The division of running data sets into batches."""

from hypothesis import given, settings
from hypothesis import strategies as st

from jspikeslab.execution import compaction


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.integers(1, 5000), st.integers(1, 1024), st.sampled_from([1, 8, 128]))
def test_batches_cover_all_datasets_with_few_sizes(dataset_count, max_batch_size, chain_count):
    sizes = compaction.split_into_batches(dataset_count, max_batch_size, chain_count)
    assert sum(sizes[:-1]) < dataset_count <= sum(sizes)
    assert set(sizes) <= {max_batch_size // compaction.BATCH_SIZE_RATIO**k for k in range(4)}
