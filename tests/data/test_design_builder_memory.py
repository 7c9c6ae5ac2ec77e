"""Design matrices of large data, whose memory must stay near the size of X."""

import tracemalloc

import jax
import numpy as np
import pytest

from jspikeslab.adaptation.screening import correlate_columns
from jspikeslab.data import design_builder
from jspikeslab.data.dataset import prepare_dataset


@pytest.mark.slow
def test_int8_genotypes_are_standardized_without_float_copy():
    rng = np.random.default_rng(0)
    genotypes, response = rng.integers(3, size=(500, 60_000), dtype=np.int8), rng.normal(size=500)
    tracemalloc.start()
    dataset = prepare_dataset(genotypes, response)
    design = design_builder.DesignBuilder().build_design(
        dataset, response - response.mean(), np.float64
    )
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert design.columns.dtype == np.int8 and peak_bytes < genotypes.nbytes
    with jax.enable_x64(True):
        correlate = jax.jit(
            lambda design: correlate_columns(
                design, design.get_weighted_response()[None], "float32"
            )
        )
        memory_analysis = correlate.lower(design).compile().memory_analysis()
        assert memory_analysis.temp_size_in_bytes < genotypes.nbytes
        products = np.asarray(correlate(design))[0]
    indices = np.arange(0, 60_000, 997)
    np.testing.assert_allclose(
        design.get_weighted_columns(indices), dataset.standardize_columns(indices).T, atol=1e-12
    )
    np.testing.assert_allclose(
        products[indices], response @ dataset.standardize_columns(indices), atol=1e-3
    )


@pytest.mark.parametrize(("noise_std", "is_reduced"), [(1.0, True), (1e-4, False)])
def test_tall_data_are_reduced_unless_float32_rounding_exceeds_noise(noise_std, is_reduced):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(50_000, 5))
    dataset = prepare_dataset(X, 2 * X[:, 0] + noise_std * rng.normal(size=50_000))
    design = design_builder.DesignBuilder().build_design(
        dataset, dataset.y - dataset.y.mean(), np.dtype("float32")
    )
    assert (len(design.response) < 1000) == is_reduced
    coefs = (
        np.linalg.lstsq(columns, response)[0]
        for columns, response in (
            (design.columns[:5].T.astype(float), design.response.astype(float)),
            (dataset.standardize_columns(), dataset.y - dataset.y.mean()),
        )
    )
    assert np.abs(np.subtract(*coefs)[1:]).max() < 0.01 * noise_std / 50_000**0.5
