"""With `grad` outside a jit, JAX runs two programs. The origin is that of `grad` inside it."""

import contextlib
import gc
import weakref

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support import failure

import tracefilter

JITS = {
    "jax": jax.jit,
    "equinox": eqx.filter_jit,
    "nnx": nnx.jit,
    "ours": tracefilter.jit,
    "our filter": tracefilter.filter_jit,
}


def by_vjp(fn):
    return lambda x, *rest: jax.vjp(lambda x: fn(x, *rest), x)[1](1.0)


GRADS = {
    "grad": jax.grad,
    "value_and_grad": jax.value_and_grad,
    "vjp": by_vjp,
    "filter_grad": eqx.filter_grad,
    "nnx.grad": nnx.grad,
}


def line_of(fn, offset):
    return fn.__code__.co_firstlineno + offset


def fail(fn, *args, watched=True):
    watching = tracefilter.watch() if watched else contextlib.nullcontext()
    with pytest.raises(tracefilter.CheckError) as caught, watching:
        fn(*args)
    assert caught.value.report.origin, str(caught.value)
    return caught.value.report.origin


def facts_of(origin):
    """All but the way to the check, which ends on another line."""
    return [line for line in str(origin).splitlines() if not line.startswith("  via ")]


def length(x):
    squares = x * x
    return jnp.sqrt(squares).sum()


def guarded_length(x):
    return length(tracefilter.raise_if_grad(x, tracefilter.nonfinite))


def masked_root(w, batch):
    roots = jnp.sqrt(w * batch["x"])
    return jnp.where(batch["x"] > 0, roots, 0).sum()


def masked_error(w, batch):
    error = (w - batch["y"]) ** 2
    return jnp.where(jnp.isnan(batch["y"]), 0, error).sum()


@pytest.mark.parametrize("jit", JITS.values(), ids=JITS)
@pytest.mark.parametrize("grad", GRADS.values(), ids=GRADS)
@pytest.mark.parametrize("fn", [length, guarded_length])
def test_the_line_that_made_a_residual_is_named(fn, grad, jit):
    origin = fail(grad(jit(fn)), jnp.array([1.0, 0.0]), watched=fn is length)
    assert (origin.lineno, origin.cause) == (line_of(length, 2), "no_derivative")
    assert (origin.index, origin.backward, origin.argument) == ((1,), True, None)
    assert origin.operand_line.lineno == line_of(length, 1)


@pytest.mark.parametrize("jit", JITS.values(), ids=JITS)
@pytest.mark.parametrize("grad", [jax.grad, by_vjp])
@pytest.mark.parametrize("array", [jnp.array, np.float32], ids=["jax", "numpy"])
def test_arguments_keep_their_names(array, grad, jit):
    origin = fail(grad(jit(masked_error)), jnp.ones(2), {"y": array([1.0, np.nan])})
    assert (origin.cause, origin.argument) == ("input", "batch['y']")
    assert origin.masked_by.lineno == line_of(masked_error, 2)


@pytest.mark.parametrize(
    "around",
    [
        lambda grad, jit: grad(jit(masked_root)),
        lambda grad, jit: jax.vmap(grad(jit(masked_root))),
        lambda grad, jit: grad(lambda w, batch: jax.vmap(jit(masked_root))(w, batch).sum()),
    ],
    ids=["plain", "vmap outside", "vmap inside"],
)
def test_the_text_is_that_of_grad_inside(around):
    args = jnp.ones((2, 2)), {"x": jnp.array([[1.0, 2.0], [-3.0, 4.0]])}
    outside = fail(around(jax.grad, jax.jit), *args)
    inside = fail(jax.jit(around(jax.grad, lambda fn: fn)), *args)
    assert facts_of(outside) == facts_of(inside)
    assert (outside.cause, outside.index) == ("domain", (1, 0))
    assert outside.masked_by.lineno == line_of(masked_root, 2)


def test_a_finite_residual_is_followed_to_its_argument():
    def loss(w, counts):
        return (tracefilter.raise_if_grad(w, tracefilter.nonfinite) / counts).sum()

    origin = fail(jax.grad(jax.jit(loss)), jnp.ones(2), jnp.array([2.0, 0.0]), watched=False)
    assert origin.cause == "division_by_zero"
    assert "counts[1]" in str(origin)


def test_a_finite_residual_is_followed_to_its_line():
    def loss(w, counts):
        spare = counts - 2
        return (tracefilter.raise_if_grad(w, tracefilter.nonfinite) / spare).sum()

    origin = fail(jax.grad(jax.jit(loss)), jnp.ones(2), jnp.array([3.0, 2.0]), watched=False)
    assert (origin.lineno, origin.operand_line.lineno) == (line_of(loss, 2), line_of(loss, 1))


def test_each_call_of_a_jit_has_its_own_forward_pass():
    jitted = jax.jit(length)

    def loss(a, b, c):
        first = jitted(a)
        second = jitted(b)
        return first + second + jitted(c)

    origin = fail(jax.grad(loss, (0, 1, 2)), jnp.ones(3), jnp.array([1.0, 1.0, 0.0]), jnp.ones(3))
    assert (origin.cause, origin.index) == ("no_derivative", (2,))
    assert [x.lineno for x in origin.frames[-2:]] == [line_of(loss, 2), line_of(length, 2)]


def test_a_second_failure_has_its_own_values():
    gradient = jax.grad(jax.jit(length))
    indices = [fail(gradient, 1 - row).index for row in jnp.eye(2)]
    assert indices == [(0,), (1,)]


def test_the_forward_program_names_its_arguments_too():
    jitted = jax.jit(lambda w, rate: (w * jnp.log(rate)).sum())
    origin = fail(jax.grad(lambda w: jitted(2 * w, jnp.array([1.0, -1.0]))), jnp.ones(2))
    assert origin.cause == "domain"
    assert "rate[1]" in str(origin)


def test_vjp_names_the_argument_of_the_jit():
    with tracefilter.watch():
        _, backward = jax.vjp(jax.jit(lambda x: jnp.sqrt(x * x)), jnp.zeros(2))
        assert failure(backward, jnp.ones(2)).report.origin.source == "x"


def test_a_layer_is_named():
    class Net(nnx.Module):
        def __init__(self):
            self.first = nnx.Linear(2, 2, rngs=nnx.Rngs(0))

    def loss(net, x):
        return jnp.linalg.norm(net.first(x))

    net = Net()
    origin = fail(nnx.grad(nnx.jit(loss)), net, jnp.zeros(2))
    assert (origin.cause, origin.source, origin.layer) == ("no_derivative", "x", None)
    net.first.kernel[...] = jnp.zeros((2, 2))
    assert fail(nnx.grad(nnx.jit(loss)), net, jnp.ones(2)).layer == "first"


@pytest.mark.parametrize("watched", [True, False])
def test_a_bare_scan(watched):
    def total(w, xs):
        def step(carry, x):
            guarded = w if watched else tracefilter.raise_if_grad(w, tracefilter.nonfinite)
            return carry + jnp.sqrt(guarded * x), None

        return jax.lax.scan(step, 0.0, xs)[0]

    origin = fail(jax.grad(total), jnp.ones(()), jnp.array([1.0, 0.0, 2.0]), watched=watched)
    assert (origin.lineno, origin.cause, origin.step) == (line_of(total, 3), "no_derivative", (1,))
    assert f"the loop at line {line_of(total, 5)}" in str(origin)
    assert [x.name for x in origin.frames] == ["test_a_bare_scan", "fail", "total", "step"]


def test_a_bare_scan_has_the_names_of_grad():
    def total(w, labels):
        return jax.lax.scan(lambda c, y: (c + masked_error(w, {"y": y}), None), 0.0, labels)[0]

    assert fail(jax.grad(total), jnp.ones(()), jnp.array([1.0, np.nan])).argument == "labels"


def test_a_bare_cond():
    gradient = jax.grad(lambda x: jax.lax.cond(x[0] < 1, length, jnp.sum, x))
    origin = fail(gradient, jnp.zeros(2))
    assert (origin.lineno, origin.cause) == (line_of(length, 2), "no_derivative")


@pytest.mark.parametrize("watched", [True, False])
@pytest.mark.slow
def test_diffrax(watched):
    def field(t, y, rate):
        y = y if watched else tracefilter.raise_if_grad(y, tracefilter.nonfinite)
        return -rate * jnp.sqrt(y * y)

    def loss(y0, rate):
        term, solver = diffrax.ODETerm(field), diffrax.Euler()
        return diffrax.diffeqsolve(term, solver, 0, 1, 0.25, y0, args=rate).ys.sum()

    args = jnp.array([1.0, 0.0]), jnp.ones(())
    origin = fail(jax.grad(loss), *args, watched=watched)
    assert (origin.lineno, origin.index, origin.backward) == (line_of(field, 2), (1,), True)
    assert facts_of(origin) == facts_of(fail(jax.jit(jax.grad(loss)), *args, watched=watched))


def test_a_nan_that_is_saved_and_reaches_no_gradient_is_no_failure():
    def loss(x):
        return jnp.sqrt(jnp.where(x > 0, x, -1.0))[0]

    with tracefilter.watch():
        gradient = jax.grad(jax.jit(loss))(jnp.array([4.0, -1.0]))
    assert gradient.tolist() == [0.25, 0.0]


@pytest.mark.parametrize("grad", [jax.grad, lambda fn: lambda x: jax.vjp(fn, x)])
def test_a_nan_in_the_value_still_fails_the_forward_pass(grad):
    assert fail(grad(jax.jit(lambda x: jnp.sqrt(x).sum())), -jnp.ones(2)).cause == "domain"


def test_a_saved_nan_fails_a_backward_pass_that_cannot_run_again():
    def loss(w, batch):
        return masked_root(jax.new_ref(w)[...], batch)

    with pytest.raises(tracefilter.CheckError, match="NaN"), tracefilter.watch():
        jax.grad(jax.jit(loss))(jnp.ones(2), {"x": jnp.array([1.0, -1.0])})


def test_prints_are_not_repeated(capsys):
    def loss(x):
        jax.debug.print("forward")
        return length(x)

    assert fail(jax.grad(jax.jit(loss)), jnp.zeros(2)).cause == "no_derivative"
    jax.effects_barrier()
    assert capsys.readouterr().out == "forward\n"


def guarded_sine(x):
    """JAX saves the cosine, and has no more use for `x`."""
    return jnp.sin(tracefilter.raise_if_grad(x, tracefilter.nonfinite))


@pytest.fixture
def no_collector():
    """What is not freed at once stays."""
    gc.disable()
    yield
    gc.enable()


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("fn", [jnp.exp, lambda x: jnp.sin(jnp.exp(x))], ids=["result", "own"])
def test_a_result_does_not_keep_the_inputs_alive(fn):
    """The residual of `exp` is its result."""
    jitted, state = jax.jit(lambda x: fn(x)), jnp.zeros(3)
    with tracefilter.watch():
        for _ in range(3):
            old = weakref.ref(state)
            state = jax.vjp(jitted, state)[0]
    assert old() is None


@pytest.mark.usefixtures("no_collector")
def test_the_inputs_go_with_the_backward_function():
    jitted, x = jax.jit(guarded_sine), jnp.zeros(())
    jax.grad(jitted)(jnp.zeros(()))
    given, (_, backward) = weakref.ref(x), jax.vjp(jitted, x)
    del x
    assert given() is not None
    del backward
    assert given() is None


@pytest.mark.usefixtures("no_collector")
def test_nothing_is_kept_for_a_jit_with_no_check():
    jax.grad(jax.jit(guarded_sine))(jnp.zeros(()))
    jitted, x = jax.jit(lambda x: jnp.sin(x)), jnp.zeros(())
    jax.grad(jitted)(jnp.zeros(()))
    given, (_, backward) = weakref.ref(x), jax.vjp(jitted, x)
    del x
    assert given() is None
    assert backward(1.0) == (1.0,)


def test_no_tracer_leaks():
    with tracefilter.watch(), jax.checking_leaks():
        gradient = jax.vmap(jax.grad(jax.jit(length)))(jnp.array([[1.0, -2.0]]))
    assert gradient.tolist() == [[1.0, -1.0]]
