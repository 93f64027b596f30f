import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from devices.cases import CASES
from support import ROOT, ForkingPython, compiler_settings, run_python

HERE = Path(__file__).parent


@pytest.fixture(scope="module")
def env(request, tmp_path_factory):
    env = {"PYTHONPATH": str(ROOT / "tests"), "JAX_PLATFORMS": "cpu"}
    if not request.config.getoption("stock_compiler"):
        settings = compiler_settings(tmp_path_factory, optimised=False, cached=True)
        env |= {name.upper(): str(value) for name, value in settings.items()}
    return env


@pytest.fixture(scope="module")
def cases(env):
    """Runs a case in a process of its own, which need not import the libraries again."""
    modules = ["jax", "equinox", "pytest"]
    python = ForkingPython("-W", "error", HERE / "cases.py", modules=modules, env=env)
    yield python
    python.close()


@pytest.mark.parametrize("name", CASES)
def test_on_four_devices(cases, name):
    """The case holds, nothing hangs, and nothing is written to stderr, then or at exit."""
    result = cases.run(name)
    assert (result.returncode, result.stderr) == (0, "")


def test_two_processes():
    """Both raise the same report at the same call, and go on to a good call."""
    # Gloo takes its address from the host name. In namespaces of its own, that is loopback.
    isolate = ["unshare", "--map-root-user", "--net", "--uts"]
    if not shutil.which("unshare") or subprocess.run([*isolate, "true"]).returncode:
        pytest.skip("needs network namespaces")
    command = [*isolate, sys.executable, HERE / "two_processes.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stderr
    first, second = result.stdout.split("=====\n")
    assert first == second
    for way in ("jax.jit", "tracefilter.jit", "wait=False", "shard_map"):
        assert f"{way}: call 1: NaN in the array" in first
        assert f"{way}: afterwards 16.0" in first
    assert "[5, 1] = nan" in first
    assert first.count("after two skipped steps 528.0") == 2
    assert "No origin: the arrays span processes" in first
    assert "local arguments: the arrays span processes" in first
    assert "an error on one process stays there: True\n> and both go on 16.0" in first


@pytest.mark.parametrize("name", ["automatic", "shard_map_then_psum", "warns_once"])
def test_with_the_older_partitioner(env, name):
    """JAX 0.10 still has GSPMD, and writes to stderr that it is going."""
    result = run_python(HERE / "cases.py", name, env=env | {"JAX_USE_SHARDY_PARTITIONER": "0"})
    assert result.returncode == 0, result.stderr
