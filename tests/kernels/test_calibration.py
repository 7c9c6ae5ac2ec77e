"""Geweke's test at p > n. scripts/calibrate.py runs it with more replicates and more priors."""

import runpy
from pathlib import Path

import numpyro.distributions as dist
import pytest

pytestmark = pytest.mark.slow

SCRIPT = runpy.run_path(str(Path(__file__).resolve().parents[2] / "scripts" / "calibrate.py"))
CASES, MAX_Z_SCORE = SCRIPT["QUICK_CASES"], SCRIPT["MAX_Z_SCORE"]
run_geweke_test = SCRIPT["run_geweke_test"]
REPLICATE_COUNT = 400


@pytest.mark.parametrize("name", CASES)
def test_kernel_preserves_the_joint_distribution(name):
    result = run_geweke_test(CASES[name], REPLICATE_COUNT)
    assert result.moved_fraction > 0.5
    statistic, z_score = result.find_largest_z_score()
    assert abs(z_score) < MAX_Z_SCORE, statistic


def test_geweke_test_detects_a_wrong_slab_scale():
    case = CASES["normal"]
    wrong_slab = case.slab._replace(numpyro=dist.Normal(0.0, 1.0))  # the data use a scale of 0.7
    _, z_score = run_geweke_test(
        case._replace(slab=wrong_slab), REPLICATE_COUNT
    ).find_largest_z_score()
    assert abs(z_score) > MAX_Z_SCORE
