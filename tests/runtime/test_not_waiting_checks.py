"""`raise_if(..., wait=False)` under the jits of JAX, Flax and Equinox."""

import gc
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from support import failure, line_of, nnx

import tracefilter
from tracefilter import CheckError, nonfinite, raise_if

OPTIMIZER = optax.adam(0.1)
PRICES = [2.0, 3.0, -1.0, 4.0, 5.0]


@pytest.fixture(autouse=True)
def nothing_is_left_pending():
    yield
    tracefilter.wait()


def loss(predict, prices):
    return jnp.mean(jax.vmap(predict)(jnp.log(prices)) ** 2)


def functional(jit, check):
    def step(state, prices):
        grads = jax.grad(lambda w: loss(lambda x: x @ w, prices))(state[0])
        updates, moments = OPTIMIZER.update(check(grads), state[1])
        return (state[0] + updates, moments), grads.sum()

    w = jnp.ones(3)
    state, jitted = [(w, OPTIMIZER.init(w))], jit(step)

    def call(prices):
        state[0], _ = jitted(state[0], prices)

    return call, lambda: state[0]


def with_equinox(jit, check):
    def step(model, moments, prices):
        updates, moments = OPTIMIZER.update(check(eqx.filter_grad(loss)(model, prices)), moments)
        return eqx.apply_updates(model, updates), moments

    model = eqx.nn.MLP(3, 1, 4, 1, jnp.tanh, key=jax.random.key(0))
    state, jitted = [model, OPTIMIZER.init(eqx.filter(model, eqx.is_array))], jit(step)

    def call(prices):
        state[:] = jitted(*state, prices)

    return call, lambda: eqx.filter(state, eqx.is_array)


def in_place(jit, check):
    def step(model, optimizer, prices):
        value, grads = nnx.value_and_grad(lambda m: jnp.mean(m(jnp.log(prices)) ** 2))(model)
        optimizer.update(model, check(grads))
        return value

    rngs = nnx.Rngs(0)
    layers = (
        nnx.Linear(3, 4, use_bias=False, rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.5, rngs=rngs),
    )
    model = nnx.Sequential(*layers)
    optimizer, jitted = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param), jit(step)
    return lambda prices: jitted(model, optimizer, prices), lambda: nnx.state((model, optimizer))


WAYS = {
    "jax.jit": (functional, jax.jit),
    "jax.jit, donating": (functional, lambda fn: jax.jit(fn, donate_argnums=(0, 1))),
    "tracefilter.jit": (functional, tracefilter.jit),
    "eqx.filter_jit": (with_equinox, eqx.filter_jit),
    "eqx.filter_jit, donating": (with_equinox, lambda fn: eqx.filter_jit(fn, donate="all")),
    "tracefilter.filter_jit": (with_equinox, tracefilter.filter_jit),
    "nnx.jit": (in_place, lambda fn: nnx.jit(fn)),
    "nnx.jit, donating": (in_place, lambda fn: nnx.jit(fn, donate_argnums=(0, 1))),
    "nnx.jit, of trees": (in_place, lambda fn: nnx.jit(fn, graph=False)),
}


def batch(price):
    return price * jnp.arange(1.0, 13).reshape(4, 3)


def values_of(tree):
    leaves = jax.tree.leaves(tree)
    is_key = [jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves]
    return [jax.random.key_data(x) if key else x for x, key in zip(leaves, is_key, strict=True)]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_the_next_call_raises_and_the_bad_batch_is_skipped(way):
    build, jit = WAYS[way]
    call, state = build(jit, lambda grads: raise_if(grads, nonfinite, name="grads", wait=False))
    raised = []
    for number, price in enumerate(PRICES):
        prices = batch(price)
        try:
            call(prices)
        except CheckError as error:
            raised.append((number, error.report))
            call(prices)  # It has not run, so even a donated batch is still there.
    [(number, report)] = raised
    assert (number, report.history.call) == (3, 2)
    assert (report.origin.lineno, report.origin.source) == (
        line_of(in_place if build is in_place else loss, "jnp.log"),
        "prices",
    )
    clean, expected = build(jit, lambda grads: grads)
    for price in [2.0, 3.0, 4.0, 5.0]:
        clean(batch(price))
    for got, wanted in zip(values_of(state()), values_of(expected()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("way", ["jax.jit, donating", "nnx.jit", "nnx.jit, of trees"])
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_a_failed_call_leaves_exactly_the_old_state(way):
    build, jit = WAYS[way]
    call, state = build(jit, lambda grads: raise_if(grads, nonfinite, wait=False))
    call(batch(2.0))
    before = [np.array(x) for x in values_of(state())]
    call(batch(-1.0))
    assert "(wait=False), 1 call ago" in failure(tracefilter.wait).__notes__[-1]
    for got, wanted in zip(values_of(state()), before, strict=True):
        np.testing.assert_array_equal(got, wanted)


def test_a_program_waits_unless_all_its_checks_say_not_to():
    @jax.jit
    def step(x):
        return raise_if(raise_if(x, x > 9, wait=False), x < 0, "negative")

    assert failure(step, jnp.array(-1.0)).report.message == "negative"


def test_it_waits_if_the_state_is_not_certain():
    def step(params, grads):
        return params - raise_if(grads, nonfinite, wait=False)

    x, bad = jnp.ones(2), jnp.full(2, jnp.nan)
    failure(jax.jit(step), x, bad)
    failure(jax.vmap(jax.jit(lambda x: step(x, x))), bad)
    failure(jax.jit(lambda x: step(x, x)).lower(x).compile(), bad)
    failure(raise_if, bad, nonfinite, wait=False)


def test_it_waits_if_a_result_only_looks_like_the_state_or_does_not():
    def gradient(w, x):
        return raise_if(jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), nonfinite, wait=False)

    w, x = jnp.ones(3), jnp.full((2, 3), jnp.nan)
    failure(jax.jit(gradient), w, x)
    linear = jax.grad(lambda w, x: (x @ w).sum())
    failure(jax.jit(lambda w, x: raise_if(linear(w, x), nonfinite, wait=False)), w, x)
    failure(jax.jit(lambda w, x: -0.1 * (gradient(w, x) + 0.01 * w)), w, x)
    failure(jax.jit(lambda w, x: (w - gradient(w, x))[None]), w, x)
    assert jax.jit(lambda w, x: w - gradient(w, x))(w, x).tolist() == [1, 1, 1]
    failure(tracefilter.wait)


def test_a_variable_that_the_call_adds_makes_it_wait():
    @nnx.jit
    def step(model, x):
        model.seen = nnx.Intermediate(raise_if(x, nonfinite, wait=False))

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    failure(step, model, jnp.full(2, jnp.nan))
    assert not hasattr(model, "seen")


def test_a_gradient_check_need_not_wait():
    @jax.jit
    def step(w):
        return w - jax.grad(
            lambda w: jnp.sqrt(tracefilter.raise_if_grad(w, nonfinite, wait=False))
        )(w)

    assert step(jnp.array(0.0)) == 0
    assert failure(tracefilter.wait).report.origin.cause == "no_derivative"


def test_wait_must_be_a_boolean():
    with pytest.raises(TypeError, match="wait must be True or False"):
        raise_if(1.0, False, wait="no")


def test_a_later_call_gets_the_error_of_jax():
    step = jax.jit(lambda x: raise_if(x, nonfinite, wait=False) + 1)
    x = step(step(jnp.ones(2)))
    x.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(x)


@pytest.mark.parametrize("jit", [jax.jit, lambda fn: tracefilter.jit(fn, wait=False)])
def test_at_most_one_more_copy_of_the_state_is_alive(jit):
    step = jit(lambda x: raise_if(x, nonfinite, wait=False) + 1)
    x, most = step(step(jnp.zeros(12_345))), 0
    gc.collect()
    for _ in range(12):
        x = step(x)
        most = max(most, sum(array.shape == x.shape for array in jax.live_arrays()))
    assert most == 2


def lowered_for_cuda(jit, **options):
    def step(state, x):
        grads = raise_if(jax.grad(lambda w: jnp.tanh(x @ w).sum())(state[0]), nonfinite, **options)
        updates, moments = OPTIMIZER.update(grads, state[1])
        return state[0] + updates, moments

    w = jnp.ones((64, 128))
    traced = jit(step).trace((w, OPTIMIZER.init(w)), jnp.ones((8, 64)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("donated", [(), (0,)])
@pytest.mark.parametrize("on_error", ["raise", "warn"])
def test_on_a_gpu_it_has_no_branch_no_loop_and_no_statistics(donated, on_error):
    def jit(fn):
        return tracefilter.jit(fn, wait=False, donate_argnums=donated)

    text = lowered_for_cuda(jit, on_error=on_error)
    # An older JAX writes the choice of a platform as a branch on a constant, which XLA removes.
    choice = jax.jit(lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))
    constant = choice.trace(1.0).lower(lowering_platforms=("cuda",)).as_text()
    allowed = re.findall("stablehlo.case", constant) if donated and on_error == "raise" else []
    assert re.findall(r"stablehlo\.(?:while|case|if)|call @_reduce", text) == allowed


def test_on_a_gpu_a_warning_gathers_its_values_only_in_a_branch():
    text = lowered_for_cuda(lambda fn: jax.jit(fn, donate_argnums=0), on_error="warn")
    main = text[: text.index("func.func private")]
    before, _, rest = main.partition('"stablehlo.case"')
    assert "call @_reduce" in rest and "call @_reduce" not in before


def test_the_form_for_a_gpu_gives_the_same_report_and_state(monkeypatch):
    """The CPU runs it here, with no evidence gathered on the way."""
    monkeypatch.setattr("tracefilter._runtime.program.is_on_cpu", lambda flag: False)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    check = lambda grads: raise_if(grads, nonfinite, wait=False)  # noqa: E731
    call, state = functional(lambda fn: jax.jit(fn, donate_argnums=0), check)
    call(batch(2.0))
    before = np.array(state()[0])
    call(batch(-1.0))
    report = failure(tracefilter.wait).report
    assert (report.leaves[0].count, report.origin.cause) == (3, "domain")
    np.testing.assert_array_equal(state()[0], before)
