import ast
import importlib.metadata
import re
import subprocess
import sys

import pytest
from support import ROOT, run_python, run_script

import tracefilter

SOURCE = ROOT / "src" / "tracefilter"


def test_import_is_light(tmp_path):
    """Importing loads nothing heavy. Hiding loads JAX at most, and starts and hooks nothing."""
    result = run_script(
        tmp_path,
        """
        import sys, threading
        hooks = sys.excepthook, threading.excepthook
        import tracefilter
        assert not {"jax", "rich", "numpy"} & set(sys.modules)
        tracefilter.hide_in_tracebacks()
        assert not {"rich", "equinox", "flax", "optax"} & set(sys.modules)
        from jax._src import xla_bridge
        assert not xla_bridge.backends_are_initialized()
        assert hooks == (sys.excepthook, threading.excepthook)
        """,
    )
    assert (result.returncode, result.stderr) == (0, "")


def test_every_public_name_loads_and_is_typed_and_documented():
    """The lazy table, the imports for type checkers and the API page list the same names."""
    tree = ast.parse((SOURCE / "__init__.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    assert sorted(alias.name for node in imports for alias in node.names) == tracefilter.__all__
    page = (ROOT / "docs" / "api.md").read_text()
    for name in tracefilter.__all__:
        assert callable(getattr(tracefilter, name))
        assert f"`{name}" in page
    with pytest.raises(AttributeError, match="raise_iff"):
        tracefilter.raise_iff  # noqa: B018


def test_private_jax_stays_in_one_place():
    """Only `_compat` names JAX's private modules or reads equations, and it imports none."""
    for path in SOURCE.rglob("*.py"):
        text = path.read_text()
        assert not re.search(r"(import|from) (jax\._src|jaxlib)", text), path
        if "_compat" not in path.parts:
            assert not re.search(r"\b_src\b|\.params\b|\.source_info", text), path


def test_version():
    assert tracefilter.__version__ == importlib.metadata.version("tracefilter")


def test_demo():
    """The demo trains past the missing labels, names the bad leaves and the line, and goes on."""
    result = run_python("examples/demo.py", cwd=ROOT)
    source = (ROOT / "examples" / "demo.py").read_text().splitlines()
    [line] = [n for n, text in enumerate(source, 1) if "jnp.linalg.norm" in text]
    assert result.returncode == 0, result.stderr
    assert "CheckError: NaN in 4 of 4 leaves of grads" in result.stderr
    assert ".layers[0].weight" in result.stderr
    assert f"Made in the backward pass of examples/demo.py:{line}" in result.stderr
    assert "site-packages" not in result.stderr
    assert "left its usual range in call 200" in result.stderr
    assert "batch 60  skipped" in result.stdout and "batch 80  loss 0." in result.stdout


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_installs_outside_the_checkout(tmp_path, kind):
    """Each kind of distribution installs, and a failing check works from it."""
    if kind == "git":
        if not (ROOT / ".git").exists():
            pytest.skip("not a git checkout")
        target = f"git+{ROOT.as_uri()}"
    else:
        build = [sys.executable, "-m", "build", "--no-isolation", f"--{kind}", "-o", tmp_path, ROOT]
        subprocess.run(build, check=True, capture_output=True)
        [target] = tmp_path.glob("tracefilter-*")
    site = tmp_path / "site"
    install = ["install", "--no-deps", "--no-build-isolation", "--target", site, target]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    result = run_script(
        tmp_path,
        """
        import jax, tracefilter
        print(tracefilter.__file__)
        jax.jit(lambda x: tracefilter.raise_if(x, x < 0, "got {value}"))(-1.0)
        """,
        env={"PYTHONPATH": str(site)},
    )
    assert result.stdout.startswith(str(site))
    assert (site / "tracefilter" / "py.typed").exists()
    assert "CheckError: got -1.0" in result.stderr


def test_a_name_that_loads_during_a_trace_does_not_cause_a_second(tmp_path):
    source = """
        import jax, tracefilter
        fn = jax.jit(lambda x: print("traced") or tracefilter.raise_if(x, x < 0))
        fn(1), fn(2)
    """
    assert run_script(tmp_path, source).stdout == "traced\n"
