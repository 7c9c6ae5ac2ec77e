"""The approximate nearest-neighbour search for large p."""

import numpy as np
import pytest

from jspikeslab.adaptation.modes.neighbors import MAX_EXHAUSTIVE_COLUMNS, find_neighbors
from jspikeslab.core.compilation import bounded_jit

pytestmark = pytest.mark.slow


def test_simhash_finds_near_duplicates_of_either_sign():
    rng, p = np.random.default_rng(0), MAX_EXHAUSTIVE_COLUMNS + 100
    sketch, (originals, copies) = rng.normal(size=(p, 64)), rng.permutation(p)[:400].reshape(2, -1)
    sketch[copies] = sketch[originals] * rng.choice([-1, 1], (200, 1)) + 0.15 * sketch[copies]
    sketch = (sketch / np.linalg.norm(sketch, axis=1, keepdims=True)).astype(np.float32)
    neighbors = np.asarray(bounded_jit(find_neighbors)(sketch, np.zeros(p, np.float32)))[:, 1:]
    assert (neighbors[originals, 0] == copies).mean() > 0.98
    assert (np.diff(np.sort(neighbors), axis=1) > 0).all()
