"""Saving and loading results."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import numpyro.distributions as dist
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspikeslab as jss
from jspikeslab.data.dataset import prepare_dataset
from jspikeslab.families.registry import get_family
from jspikeslab.posterior import archive, saved_prior
from tests.helpers.synthetic_posteriors import build_posterior, simulate_regression

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
X, y = simulate_regression(n=12, p=3)
TABLE = pd.DataFrame({"dose µg": X[:, 0], "site": np.resize(["n", "s", "w"], 12), "b": X[:, 1]})
XI = np.random.default_rng(0).random((40, 4)) < [1, 0.6, 0.3, 0]


def make_posterior(kind="weighted", prior=None):
    if kind == "binomial":
        dataset = prepare_dataset(TABLE, y > 3, family=get_family("binomial"))
    else:
        weights = np.arange(12.0) if kind == "weighted" else None
        dataset = prepare_dataset(TABLE, y, weights=weights, always=["dose µg"])
    return build_posterior(
        dataset, XI, dense=kind == "dense", prior=prior or jss.presets.default(12, 3)
    )


def assert_posteriors_equal(first, second):
    assert repr(first) == repr(second) and repr(first.prior) == repr(second.prior)
    assert first.labels == second.labels
    assert first.to_arviz().identical(second.to_arviz())
    pd.testing.assert_frame_equal(first.summary(), second.summary())
    np.testing.assert_array_equal(first.predict(TABLE), second.predict(TABLE))


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "fit.npz"
    make_posterior().save(path)
    return path


def rewrite_archive(path, output_path, edit):
    """Copy the archive at `path` to `output_path`, after `edit(header, arrays)` has edited it."""
    with np.load(path) as npz_file:
        arrays = dict(npz_file)
    header = json.loads(arrays["jspikeslab"].tobytes())
    edit(header, arrays)
    arrays["jspikeslab"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(output_path, **arrays)
    return output_path


@pytest.mark.parametrize("kind", ["weighted", "dense", "binomial"])
def test_result_round_trips_through_save_and_pickle(kind, tmp_path):
    post, path = make_posterior(kind), tmp_path / "any name.result"
    post.save(path, include_data=True)
    jss.load(path).save(str(path), include_data=True)
    assert list(tmp_path.iterdir()) == [path]
    assert_posteriors_equal(post, jss.load(path))
    assert_posteriors_equal(post, pickle.loads(pickle.dumps(jss.load(path))))
    assert_posteriors_equal(post, pickle.loads(pickle.dumps(post)))


@pytest.mark.parametrize("version", range(1, archive.FORMAT_VERSION + 1))
def test_every_format_version_loads(version):
    post = jss.load(STORED_DIRECTORY / f"version{version}.npz")
    assert post.names == ["dose µg", "site[s]", "site[w]", "b"]
    assert (post.n, post.rows_dropped, post.always.tolist()) == (11, 1, [0])
    assert post.prior.model.b == 3
    new_row = {"dose µg": [1.0], "site": ["w"], "b": [5.0]}
    assert post.predict(new_row)[0] == pytest.approx(post.intercept + post.coef[0] + post.coef[2])
    np.testing.assert_allclose(post.draws("beta").mean(axis=(0, 1)), post.coef)
    assert post.training.is_weighted and post.training.has_response == (version == 1)


def read_keys(path, ignored_keys=()):
    """Return the keys of the arrays, the header and the schema, and the prior's recipe."""
    with np.load(path) as npz_file:
        header = json.loads(npz_file["jspikeslab"].tobytes())
        array_keys = [key for key in npz_file.files if key not in ignored_keys]
        return array_keys, list(header), list(header["schema"]), header["prior"]["recipe"]


@pytest.mark.parametrize(
    ("name", "include_data", "added_keys"),
    [("version1_incomplete", True, ["estimates/unidentified"]), ("version2", False, [])],
)
def test_new_files_have_same_keys_as_stored_files(name, include_data, added_keys, tmp_path):
    stored_path, new_path = STORED_DIRECTORY / f"{name}.npz", tmp_path / "fit.npz"
    post = jss.load(stored_path)
    replace(post, stated_prior=post.prior).save(new_path, include_data=include_data)
    assert read_keys(new_path, added_keys) == read_keys(stored_path)


@pytest.mark.parametrize(
    "prior",
    [
        *(preset(50, 3) for preset in jss.presets.PRESETS.values()),
        jss.presets.george_mcculloch(50, 3, se=[0.1, 0.2, 0.3]),
        jss.SpikeSlab(jss.SizePrior([0, -1, -np.inf, -2]), slab=jss.GPrior(47)),
        jss.SpikeSlab(
            jss.IIDBernoulli(3, [0.1, 0.5, 1]),
            slab=dist.StudentT(3.0, 0.5, 2.0),
            variance=dist.InverseGamma(2.0, 3.0),
        ),
    ],
)
def test_prior_round_trips(prior, tmp_path):
    make_posterior(prior=prior).save(tmp_path / "fit.npz")
    rebuilt = jss.load(tmp_path / "fit.npz").prior
    assert isinstance(rebuilt, jss.SpikeSlab) and repr(rebuilt) == repr(prior)
    np.testing.assert_equal(jax.tree.leaves(rebuilt), jax.tree.leaves(prior))


@pytest.mark.parametrize("name", saved_prior.NUMPYRO_DISTRIBUTIONS)
def test_each_serializable_distribution_round_trips(name):
    distribution = getattr(dist, name)(
        *[1.5, 2.5, 3.5][: len(saved_prior.NUMPYRO_DISTRIBUTIONS[name])]
    )
    rebuilt = saved_prior.SavedPrior.from_prior(distribution).restored
    assert type(rebuilt) is type(distribution)
    jax.tree.map(np.testing.assert_array_equal, rebuilt, distribution)


def test_custom_distribution_is_stored_as_description(tmp_path):
    class Normal(dist.Normal):
        """A custom class with the name of a serialisable one."""

    prior = jss.SpikeSlab(jss.IIDBernoulli(3, 0.1), slab=Normal(0.0, 2.0))
    make_posterior(prior=prior).save(tmp_path / "fit.npz")
    loaded = jss.load(tmp_path / "fit.npz").prior
    assert not isinstance(loaded, jss.SpikeSlab) and repr(loaded) == repr(prior)


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    def write_to_full_disk(file, **arrays):
        file.write(b"partial")
        raise OSError("No space left on device")

    path = tmp_path / "fit.npz"
    make_posterior().save(path)
    monkeypatch.setattr(np, "savez", write_to_full_disk)
    with pytest.raises(OSError, match="No space"):
        make_posterior("binomial").save(path)
    assert list(tmp_path.iterdir()) == [path] and jss.load(path).family == "gaussian"


def test_truncated_file_raises_descriptive_error(saved_path, tmp_path):
    content, path = saved_path.read_bytes(), tmp_path / "truncated.npz"
    for length in [0, 2, 20, 35, *range(50, len(content), 211), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"truncated\.npz is truncated"):
            jss.load(path)


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.randoms(use_true_random=True))
def test_bit_flip_is_harmless_or_detected(saved_path, random):
    content, path = bytearray(saved_path.read_bytes()), saved_path.with_name("changed.npz")
    content[random.randrange(len(content))] ^= 1 << random.randrange(8)
    path.write_bytes(content)
    try:
        post = jss.load(path)
    except ValueError as error:
        assert "damaged" in str(error) or "not a saved" in str(error)
    else:
        assert_posteriors_equal(post, jss.load(saved_path))


def test_newer_inconsistent_and_foreign_files_raise_descriptive_errors(saved_path, tmp_path):
    path = tmp_path / "other.npz"
    with pytest.raises(FileNotFoundError):
        jss.load(path)
    with pytest.raises(ValueError, match="version 99, from a newer jspikeslab"):
        jss.load(rewrite_archive(saved_path, path, lambda header, _: header.update(version=99)))
    with pytest.raises(ValueError, match=r"draws/index must be in \[0, 4\], got \[0, 77\]"):
        jss.load(
            rewrite_archive(saved_path, path, lambda _, arrays: arrays["draws/index"].fill(77))
        )
    pickled = {"estimates/pip": np.array([{}], object)}
    with pytest.raises(ValueError, match="damaged"):
        jss.load(rewrite_archive(saved_path, path, lambda _, arrays: arrays.update(pickled)))
    for write in (lambda: np.savez(path, X=X), lambda: TABLE.to_csv(path)):
        write()
        with pytest.raises(ValueError, match="not a saved jspikeslab result"):
            jss.load(path)
