"""A passing check shows in nothing that JAX says or stores."""

import os
import traceback

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import WAYS, failure, line_of, run_script

import tracefilter
from tracefilter import nonfinite, raise_if

PACKAGE = os.path.dirname(tracefilter.__file__)
WRAPPERS = {name: WAYS[name] for name in WAYS if name != "eager"}
WRAPPERS["strict"] = lambda fn: jax.jit(tracefilter.strict(fn))
WRAPPERS["api_boundary"] = lambda fn: jax.jit(tracefilter.api_boundary(fn))
wrappers = pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)


@pytest.fixture(autouse=True)
def after_a_passing_check():
    jax.jit(lambda x: raise_if(x, nonfinite))(1.0)


@wrappers
def test_a_leaked_tracer_names_the_users_line(wrap):
    kept = []

    def leak(x):
        kept.append(x * 2)

    wrap(leak)(jnp.ones(3))
    with pytest.raises(jax.errors.UnexpectedTracerError) as caught:
        kept[0] + 1
    assert f"created on line {__file__}:{line_of(leak, 'x * 2')}:" in str(caught.value)
    assert PACKAGE not in str(caught.value)


def test_a_traced_shape_names_the_users_line():
    def flatten(x):
        return x.reshape(jnp.prod(jnp.array(x.shape)))

    with pytest.raises(TypeError) as caught:
        jax.jit(flatten)(jnp.ones((2, 3)))
    assert f"from line {__file__}:{line_of(flatten, 'reshape')}:" in str(caught.value)


@pytest.mark.uncached  # A cached program has the locations of its first compilation.
@pytest.mark.parametrize("jit", [jax.jit, tracefilter.jit, tracefilter.filter_jit])
def test_no_file_of_ours_is_in_the_locations_of_a_program(jit):
    def step(w, x):
        grads = jax.grad(lambda w: jnp.sin(jax.lax.map(jnp.tanh, w * x)).sum())(w)
        return w - raise_if(grads, nonfinite)

    options = {"donate": "all"} if jit is tracefilter.filter_jit else {"donate_argnums": 0}
    lowered = jit(step, **options).lower(jnp.ones(3), 2.0)
    lowered = getattr(lowered, "lowered", lowered)  # Equinox wraps it.
    for text in lowered.as_text(debug_info=True), lowered.compile().as_text():
        assert __file__ in text and PACKAGE not in text


def test_no_frame_of_ours_is_in_the_traceback_of_another_error():
    broken = jax.custom_jvp(jnp.sin)
    broken.defjvp(lambda primals, tangents: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        jax.grad(jax.jit(lambda x: broken(x)))(1.0)
    error = caught.value
    while error is not None:
        assert not any(PACKAGE in x.filename for x in traceback.extract_tb(error.__traceback__))
        error = error.__cause__


def test_no_frame_of_ours_is_in_the_message_of_error_if():
    fn = eqx.filter_jit(tracefilter.jit(lambda x: eqx.error_if(x, x < 0, "theirs")))
    with pytest.raises(eqx.EquinoxRuntimeError, match="theirs") as caught:
        fn(jnp.array(-1.0))
    assert __file__ in str(caught.value) and PACKAGE not in str(caught.value)


class Steep(ValueError):
    pass


@pytest.mark.parametrize("error", [None, Steep])
@pytest.mark.parametrize("jit", [jax.jit, lambda fn: fn])
def test_a_failure_in_a_backward_pass_has_no_second_traceback(jit, error):
    root = jit(lambda x: jnp.sqrt(tracefilter.raise_if_grad(x, nonfinite, error=error)))
    with pytest.raises(error or tracefilter.CheckError) as caught:
        jax.grad(root)(0.0)
    assert "".join(traceback.format_exception(caught.value)).count("Traceback") == 1


def test_the_origin_in_a_backward_program_says_so(tmp_path):
    script = """
    import jax, jax.numpy as jnp, tracefilter
    tracefilter.watch()
    chi2 = jax.jit(lambda level, pixels: jnp.nansum((level - pixels) ** 2 / pixels))
    jax.grad(chi2)(1.0, jnp.array([2.0, jnp.nan]))
    """
    text = run_script(tmp_path, script).stderr
    assert text.count("Traceback") == 1
    assert "was used in the backward pass of script.py:4" in text


def test_a_forward_program_under_grad_is_not_called_backward():
    fn = jax.jit(lambda x: raise_if(jnp.log(x), nonfinite))
    assert not failure(jax.grad(fn), -1.0).report.origin.backward
