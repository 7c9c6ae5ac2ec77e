"""The names that docstring examples use: `jss`, `np`, `X`, `y`, `post` and `output_directory`."""

import gc
import os
import re
from functools import cache

import jax
import numpy as np
import pytest

import jspikeslab as jss
from jspikeslab.core.compilation import COMPILER_OPTIONS

# Most tests trace and compile for longer than they run. Those that start a process keep the users'
# options. XLA reads its flags once, and they cover the programs that tests pass to `jax.jit`.
_options = COMPILER_OPTIONS["sampling"]["cpu"] = COMPILER_OPTIONS["auxiliary"]["cpu"]
COMPILER_OPTIONS["control"]["cpu"] = _options | {"xla_backend_optimization_level": 0}
with pytest.MonkeyPatch.context() as _patch:
    _flags = " ".join(f"--{name}={value}".lower() for name, value in _options.items())
    _patch.setenv("XLA_FLAGS", f"{os.environ.get('XLA_FLAGS', '')} {_flags}".strip())
    jax.jit(abs)(0)
gc.set_threshold(100_000)

SLOW_DOCTEST = re.compile(r"\bpost\b|\b(fit|fit_many|fit_sias\w*|sample)\(|[Gg]ibbs")

_rng = np.random.default_rng(0)
X = _rng.normal(size=(100, 200))
y = 2 * X[:, 0] - X[:, 1] + _rng.normal(size=100)


@cache
def fit_example():
    return jss.fit(X, y, seed=0)


def pytest_collection_modifyitems(items):
    """Mark the doctests that compile a sampler as slow."""
    for item in items:
        if isinstance(item, pytest.DoctestItem) and SLOW_DOCTEST.search(get_doctest_source(item)):
            item.add_marker(pytest.mark.slow)


def get_doctest_source(item):
    return "".join(example.source for example in item.dtest.examples)


@pytest.fixture(autouse=True)
def add_doctest_names(request):
    """Fill the doctest namespace. `post` is fitted once, and only if an example uses it."""
    if not isinstance(request.node, pytest.DoctestItem):
        return
    names = request.getfixturevalue("doctest_namespace")
    names.update(jss=jss, np=np, X=X, y=y, output_directory=request.getfixturevalue("tmp_path"))
    if "post" in get_doctest_source(request.node):
        names["post"] = fit_example()
