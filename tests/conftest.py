import compileall
import gc
import os
import py_compile
import re
import warnings

import pytest
import sampling
from startup.sitecustomize import log_faults_to
from support import ROOT, compiler_settings, python_with_jax

import tracefilter


def pytest_addoption(parser):
    parser.addoption(
        "--stock-compiler",
        action="store_true",
        help="compile every program as JAX does by default",
    )
    parser.addoption(
        "--sample",
        metavar="SEED",
        help="run the sample of each test's cases that this text chooses",
    )


def pytest_configure(config):
    # The workers fill the cores, so threads of BLAS would only spin while they wait for one.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(20_000)  # Tracing makes many objects that soon die without a collection.
    if not hasattr(config, "workerinput"):
        # Under PYTHONDONTWRITEBYTECODE each subprocess would compile the package again.
        # A hash, unlike a time stamp, notices two edits in one second.
        by_hash = py_compile.PycInvalidationMode.CHECKED_HASH
        compileall.compile_dir(ROOT / "src", quiet=2, invalidation_mode=by_hash)


@pytest.hookimpl(trylast=True)  # After `-k`, so that it samples what was asked for.
def pytest_collection_modifyitems(config, items):
    if seed := config.getoption("sample"):
        kept = set(sampling.choose(items, seed))
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]
    # These are slow, and at the end of the run one worker would have them all.
    items.sort(key=lambda item: item.path.name not in ("test_docs.py", "test_package.py"))


def pytest_runtest_setup():
    """Spare the garbage collections of a test a walk over all that JAX has cached before it."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def quick_compiler(request, tmp_path_factory):
    """Compiling takes most of a run, so take the short cuts that the test's marks allow."""
    import jax
    from jax.experimental.compilation_cache import compilation_cache

    marks = {mark.name for mark in request.node.iter_markers()}
    is_stock = request.config.getoption("stock_compiler") or "jax_contract" in request.path.parts
    is_optimised = is_stock or "optimised" in marks
    is_cached = not is_stock and "uncached" not in marks
    settings = compiler_settings(tmp_path_factory, optimised=is_optimised, cached=is_cached)
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()  # This has JAX read the settings again, and deletes nothing.


@pytest.fixture(autouse=True, scope="session")
def trials_are_over():
    """They run at the first checked call, where a test would count their calls as its own."""
    from tracefilter._compat.patches import Feature, confirm

    for feature in Feature.FLAGS, Feature.FAST_CALLS, Feature.AHEAD_OF_TIME, Feature.RESTORING:
        assert confirm(feature)


@pytest.fixture(autouse=True, scope="session")
def forking_server(tmp_path_factory):
    python_with_jax.cwd = tmp_path_factory.mktemp("scripts")
    yield
    python_with_jax.close()


@pytest.fixture
def registry():
    """An empty registry with hiding on, put back as it was afterwards."""
    before = tracefilter.exclusions()
    with tracefilter.show_in_tracebacks():
        for path in before:
            tracefilter.unregister_exclusion(path)
        tracefilter.hide_in_tracebacks(__file__)
        tracefilter.unregister_exclusion(__file__)
        yield
        for path in tracefilter.exclusions():
            tracefilter.unregister_exclusion(path)
        for path in before:
            tracefilter.register_exclusion(path)


@pytest.fixture(autouse=True)
def nothing_left_behind(no_swallowed_fault, tmp_path_factory, monkeypatch):
    """Keep hooks, calls in flight, held-back warnings and IPython's history from other tests."""
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path_factory.getbasetemp()))
    yield
    try:
        with warnings.catch_warnings(action="ignore", category=tracefilter.CheckWarning):
            tracefilter.wait()
    finally:
        tracefilter.uninstall()


@pytest.fixture(autouse=True)
def no_swallowed_fault(request, tmp_path_factory, monkeypatch):
    """Fail a test in which tracefilter survived a fault of its own, here or in a subprocess."""
    path = tmp_path_factory.getbasetemp() / "faults.log"
    path.write_text("")
    monkeypatch.setenv("FAULT_LOG", str(path))
    with log_faults_to(path):
        yield
    text = path.read_text()
    expected = {mark.args[0] for mark in request.node.iter_markers("swallows")}
    assert set(re.findall(r"(?m)^Failed while (.*)\.$", text)) == expected, text
