"""A sample of the random programs. `run.py` takes any range of seeds."""

from pathlib import Path

import pytest
from support import run_python

RUN = Path(__file__).parent / "run.py"


def run_five_seeds(first, devices):
    result = run_python(RUN, first, first + 4, "--devices", devices)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("first", range(0, 40, 5))
def test_random_programs_agree_with_the_reference(first):
    run_five_seeds(first, devices=1)


@pytest.mark.parametrize("first", range(0, 20, 5))
def test_random_programs_on_four_devices(first):
    run_five_seeds(first, devices=4)
