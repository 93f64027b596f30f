"""Each `on_error`, in each way."""

import re
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import WAYS, by_callback, failure, line_of, run_script

import tracefilter
from tracefilter import CheckWarning, raise_if, raise_if_grad

ways = pytest.mark.parametrize("way", ["eager", "jax.jit", "tracefilter.jit", "collect"])
X = np.array([1.0, -2.0], "float32")


@ways
def test_warn(way):
    """Each check warns at its own line and the program goes on, to a later error too."""

    def fn(x):
        x = raise_if(x, x < 0, "first {value}", on_error="warn")
        x = raise_if(x * 2, x < 0, "second {value}", on_error="warn")
        return raise_if(x, x < -9, "fatal")

    run = WAYS[way](fn)
    run(X * X)
    with pytest.warns(CheckWarning) as caught:
        np.testing.assert_array_equal(run(X), 2 * X)
    assert [(w.message.report.message, w.filename, w.lineno) for w in caught] == [
        ("first -2.0", __file__, line_of(fn, "first")),
        ("second -4.0", __file__, line_of(fn, "second")),
    ]
    with pytest.warns(CheckWarning):
        assert failure(run, X * 9).report.message == "fatal"


@pytest.mark.parametrize(("way", "count"), [(by_callback, 10), (jax.jit, 1)])
def test_a_long_scan_does_not_flood(way, count):
    """A callback is slowed down after a burst. A flag counts a whole call's failures."""
    steps = 20_000 if way is by_callback else 1_000_000
    check = lambda x: raise_if(x, x < 0, on_error="warn")  # noqa: E731
    with warnings.catch_warnings(record=True, action="always") as caught:
        jax.block_until_ready(way(lambda xs: lax.map(check, xs))(-jnp.ones(steps)))
        tracefilter.wait()
    assert count <= len(caught) <= 2 * count
    assert ("at most" if way is by_callback else "999,999 other times") in str(
        caught[count - 1].message
    )


@ways
def test_nan(way):
    """Only the failing row's floating-point leaves change, and the host is not called."""
    fn = jax.vmap(lambda x: raise_if((x, x.astype(int)), x < 0, on_error="nan"))
    floats, integers = WAYS[way](fn)(X)
    np.testing.assert_array_equal(floats, [1, np.nan])
    np.testing.assert_array_equal(integers, [1, -2])
    assert "callback" not in jax.jit(fn).lower(X).as_text(debug_info=False)


@ways
def test_breakpoint(way, monkeypatch, capfd):
    """The report is printed, the hook sees the values, and the program goes on."""
    scopes = []
    monkeypatch.setattr(sys, "breakpointhook", lambda: scopes.append(sys._getframe(1).f_locals))
    fn = WAYS[way](
        lambda x: raise_if(x, x < 0, "stop", values={"twice": 2 * x}, on_error="breakpoint")
    )
    np.testing.assert_array_equal(fn(X), X)
    [scope] = scopes
    assert (scope["tree"].tolist(), scope["twice"].tolist()) == ([1, -2], [2, -4])
    assert "stop" in capfd.readouterr().err


def test_breakpoint_in_pdb(tmp_path):
    source = """
        import jax
        from tracefilter import raise_if
        jax.jit(lambda x: raise_if(x, x < 0, values={"y": x * 21}, on_error="breakpoint"))(-2)
        print("done")
    """
    result = run_script(tmp_path, source, stdin="p int(y)\nc\n")
    assert result.returncode == 0, result.stderr
    assert "-42" in result.stdout
    assert result.stdout.endswith("done\n")


@pytest.mark.parametrize("check", [raise_if, raise_if_grad])
def test_off_traces_nothing(check, monkeypatch):
    """The variable is the default only for checks that name none."""
    monkeypatch.setenv("TRACEFILTER_ON_ERROR", "off")
    checked = jax.make_jaxpr(lambda x: check(x, lambda x: 1 / 0) * 2)(X)
    assert str(checked) == str(jax.make_jaxpr(lambda x: x * 2)(X))
    assert failure(raise_if, X, X < 0, on_error="raise").report.leaves


@pytest.mark.parametrize("jit", [lambda fn: fn, jax.jit])
def test_a_filter_selects_a_warning_by_its_module(jit):
    fn = jit(lambda x: raise_if(x, x < 0, on_error="warn"))
    with warnings.catch_warnings(action="ignore"):
        warnings.filterwarnings("error", module=re.escape(__name__) + "$")
        with pytest.raises(tracefilter.CheckWarning):
            fn(-1)
