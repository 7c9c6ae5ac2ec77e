"""Expansion and validation of a study's grid, from Python and from TOML, without fitting."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspikeslab as jss

EXAMPLE_TOML = """\
seed = 1
replicates = 200
[data]
n = [100, 200]
p = 500
s = 5
correlation = "ar1"
rho = 0.5
signal = 1.0
[prior]
preset = ["default", "castillo"]
"""
DATA_SETTINGS = dict(n=30, p=6, s=2)


def load_toml(tmp_path, text, encoding="utf-8"):
    (tmp_path / "study.toml").write_bytes(text.encode(encoding))
    return jss.Study.from_toml(tmp_path / "study.toml")


def get_setting_values(study, *names):
    return [tuple(setting.get(name) for name in names) for setting in study.settings]


@pytest.mark.parametrize("text", [EXAMPLE_TOML, "\ufeff" + EXAMPLE_TOML.replace("\n", "\r\n")])
def test_lists_are_axes(tmp_path, text):
    study = load_toml(tmp_path, text)
    assert (study.seed, study.replicates) == (1, 200)
    assert get_setting_values(study, "n", "p", "rho", "preset") == [
        (n, 500, 0.5, preset) for n in (100, 200) for preset in ("default", "castillo")
    ]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("replicates", "replicats", "'replicats'.*Did you mean 'replicates'"),
        ("replicates = 200\n", "", "no top-level key 'replicates'"),
        ("200\n[", "0\n[", "replicates must be .* got 0"),
        ("200\n[", "[1, 2]\n[", r"replicates must be .* got \[1, 2\]"),
        ("seed = 1", "seed = -1", "seed must be .* got -1"),
        ("seed = 1", "level = 95", "level must be .* got 95"),
        ("seed = 1", 'diagnostics = "no"', "diagnostics must be a boolean, got 'no'"),
        ("[prior]", "[priors]", "Did you mean 'prior'"),
        ("rho", "roh", "'roh' is not a data setting"),
        ("rho = 0.5", "rho = [0.5, 1.5]", "rho must be .* got 1.5"),
        ("rho = 0.5", "rho = 0,5", "not valid TOML.*line 8"),
        ("rho = 0.5", "rho = nan", "rho must be .* got nan"),
        ('"ar1"', '"independent"', "rho has no effect"),
        ('"ar1"', "ar1", "Put strings in quotes"),
        ("[100, 200]", "[]", "n must have at least one value"),
        ("[100, 200]", '[100, "200"]', "n must be .* got '200'"),
        ("p = 500", "p = [500, 4]", "s must be .* got 5"),
        ("p = 500\n", "", "p is required"),
        ("p = 500", f"p = {list(range(5, 6000))}", "at most 10000 settings"),
        ("p = 500", 'X = "absent.csv"', "absent.csv does not exist"),
        ("p = 500", 'simulator = "absent.py:f"', "absent.py does not exist"),
        ("p = 500", 'simulator = "ar1"', "'file.py:function'"),
        ('"castillo"', '"castilo"', "Did you mean 'castillo'"),
        ("preset", "presets", "'presets'.*Did you mean 'preset'"),
        ("[prior]", "[prior]\nexpected_size = 600", "expected_size"),
        ("[prior]", '[prior]\na = "one"', "'a': 'one'"),
        ("[prior]", "[prior]\nspike_rate = 1", "'spike_rate' is not a setting of these priors"),
        ("[prior]", "[fit]\npiptol = 0.1\n[prior]", "Did you mean 'pip_tol'"),
        ("[prior]", "[fit]\npip_tol = -1\n[prior]", "pip_tol"),
        ("[prior]", "[fit]\nalways = [500]\n[prior]", "always"),
        ("[prior]", '[fit]\nselect = "best"\n[prior]', "select must be .* got 'best'"),
        ("[prior]", '[fit]\nmethod = "sias"\nc = 0.5\n[prior]', "c must be .* got 0.5"),
        ("[prior]", '[fit]\nmethod = "lasso"\n[prior]', "Did you mean 'alasso'"),
        ("[prior]", '[fit]\nmethod = "scad"\n[prior]', "prior has no effect"),
        ("[prior]", '[fit]\nmethod = "scad"\ntuning = "cv"\n[prior]', "tuning"),
        ("[prior]", '[fit]\nmissing_data = "mean"\n[prior]', "missing_data has no effect"),
    ],
    ids=lambda text: text[:24],
)
def test_invalid_toml_raises_and_names_the_setting(tmp_path, old, new, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        load_toml(tmp_path, EXAMPLE_TOML.replace(old, new))


def test_non_utf8_toml_raises(tmp_path):
    with pytest.raises(ValueError, match="not UTF-8"):
        load_toml(tmp_path, EXAMPLE_TOML, "utf-16")


def test_axis_spans_only_applicable_settings():
    study = jss.Study(
        replicates=1,
        data=dict(DATA_SETTINGS, correlation=["independent", "ar1"], rho=[0.3, 0.6]),
        prior=dict(preset=["default", "castillo"], a=[1, 2]),
        fit=dict(method=["bayes", "scad"], tuning="re"),
    )
    methods = [("default", None, None), ("castillo", 1, None), ("castillo", 2, None)]
    assert get_setting_values(study, "rho", "preset", "prior_a", "tuning") == [
        (rho, *method) for rho in (None, 0.3, 0.6) for method in [*methods, (None, None, "re")]
    ]


def test_tables_are_concatenated_and_a_vector_is_one_value():
    data = [dict(n=30, p=6, beta=[3, 0, 1]), dict(n=40, p=9, beta=[[1], [2, 2]])]
    assert get_setting_values(jss.Study(replicates=1, data=data), "n", "p", "beta") == [
        (30, 6, [3, 0, 1]),
        (40, 9, [1]),
        (40, 9, [2, 2]),
    ]


@pytest.mark.slow
@settings(max_examples=15, deadline=None, derandomize=True)
@given(seed=st.integers(0, 2**70), replicate=st.integers(0, 10**6), order=st.permutations(range(3)))
def test_data_depend_only_on_the_seed_the_setting_and_the_replicate(seed, replicate, order):
    single_setting = jss.Study(seed=seed, replicates=1, data=dict(DATA_SETTINGS, signal=2.0))
    signals = [[1, 2, 3][k] for k in order]
    data = dict(signal=signals, sigma=1, **DATA_SETTINGS)
    grid = jss.Study(seed=seed, replicates=9, data=data, prior=["castillo", "default"])
    X, y = single_setting.simulate(0, replicate)[:2]
    for index, setting in enumerate(grid.settings):
        actual = grid.simulate(index, replicate)
        is_same_setting = setting["signal"] == 2
        assert np.array_equal(actual.X, X) == np.array_equal(actual.y, y) == is_same_setting
    assert not np.array_equal(single_setting.simulate(0, replicate + 1).X, X)
    other_seed = jss.Study(seed=seed + 1, replicates=1, data=dict(DATA_SETTINGS, signal=2.0))
    assert not np.array_equal(other_seed.simulate(0, replicate).X, X)


def test_matrix_and_function_paths_are_relative_to_the_toml_file(tmp_path):
    X = np.random.default_rng(0).integers(3, size=(30, 3))
    rows = [f"mouse {i},{a},{b},{c}" for i, (a, b, c) in enumerate(X)]
    (tmp_path / "genes.csv").write_text("\n".join(["id,a,b,c", *rows]))
    (tmp_path / "priors.py").write_text(
        "import jspikeslab as jss\n"
        "def build_iid_prior(n, p, prob): return jss.SpikeSlab(jss.IIDBernoulli(p, prob))\n"
    )
    text = (
        'replicates = 1\n[prior]\npreset = "priors.py:build_iid_prior"\nprob = 0.3\n'
        '[data]\nX = "genes.csv"\n'
    )
    with pytest.raises(ValueError, match=r"exclude = \['id'\]"):
        load_toml(tmp_path, text)
    study = load_toml(tmp_path, text + 'exclude = "id"')
    assert get_setting_values(study, "X", "n", "preset", "prior_prob") == [
        ("genes.csv", 30, "build_iid_prior", 0.3)
    ]
    np.testing.assert_array_equal(study.simulate(0, 0).X, X)


def simulate_constant(key, size=5, **_):
    return np.eye(size, 2), np.ones(5), np.ones(2)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        (dict(data=dict(simulator=lambda key, n: None, m=3)), "'m' is not one of its parameters"),
        (dict(data=dict(simulator=lambda key: None)), r"must return \(X, y, beta\)"),
        (
            dict(data=dict(simulator=simulate_constant, size=4)),
            r"shapes \(4, 2\), \(5,\) and \(2,\)",
        ),
        (
            dict(data=dict(simulator=simulate_constant, power=2)),
            "'power' has the name of a result column",
        ),
        (dict(data=dict(simulator=simulate_constant, distribution=len)), "Give it a name"),
        (dict(data=[30, 6]), "data must be a table"),
        (dict(data=DATA_SETTINGS, prior=jss.presets.default(30, 7)), "for 6 variables"),
        (
            dict(data=DATA_SETTINGS, prior=dict(preset="george_mcculloch", se=[1, 2])),
            "hyperparameters",
        ),
        (dict(data=DATA_SETTINGS, prior=lambda n, p: None), "must be a SpikeSlab"),
        (
            dict(data=DATA_SETTINGS, prior=[jss.presets.castillo(30, 6, a=a) for a in (1, 2)]),
            "have the same name",
        ),
    ],
)
def test_invalid_simulators_tables_and_priors_raise(keywords, message):
    with pytest.raises(ValueError, match=message):
        jss.Study(replicates=1, **keywords)
