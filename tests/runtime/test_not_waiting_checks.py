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
    "jax.jit": (functional, lambda fn: jax.jit(fn, donate_argnums=0)),
    "jax.jit, donating all": (functional, lambda fn: jax.jit(fn, donate_argnums=(0, 1))),
    "tracefilter.jit": (functional, lambda fn: tracefilter.jit(fn, donate_argnums=0)),
    "eqx.filter_jit": (with_equinox, lambda fn: eqx.filter_jit(fn, donate="all")),
    "tracefilter.filter_jit": (with_equinox, lambda fn: tracefilter.filter_jit(fn, donate="all")),
    "nnx.jit": (in_place, lambda fn: nnx.jit(fn)),
    "nnx.jit, donating": (in_place, lambda fn: nnx.jit(fn, donate_argnums=(0, 1))),
    "nnx.jit, of trees": (in_place, lambda fn: nnx.jit(fn, graph=False)),
}
WAITING = {
    "jax.jit, not donating": (functional, jax.jit),
    "eqx.filter_jit, not donating": (with_equinox, eqx.filter_jit),
}


def batch(price):
    return price * jnp.arange(1.0, 13).reshape(4, 3)


def values_of(tree):
    leaves = jax.tree.leaves(tree)
    is_key = [jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in leaves]
    return [jax.random.key_data(x) if key else x for x, key in zip(leaves, is_key, strict=True)]


waits = pytest.mark.filterwarnings("ignore:step waits for its checks")


@pytest.mark.parametrize("way", [*WAYS, *(pytest.param(way, marks=waits) for way in WAITING)])
@pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")
def test_the_recipe_skips_just_the_bad_batch(way):
    build, jit = (WAYS | WAITING)[way]
    call, state = build(jit, lambda grads: raise_if(grads, nonfinite, name="grads", wait=False))
    raised = []
    for number, price in enumerate(PRICES):
        prices = batch(price)
        try:
            call(prices)
        except CheckError as error:
            raised.append((number, error.report))
            if error.deferred:
                call(prices)  # It has not run, so even a donated batch is still there.
    [(number, report)] = raised
    assert (number, report.history.call) == (3 if way in WAYS else 2, 2)
    assert (report.origin.lineno, report.origin.source) == (
        line_of(in_place if build is in_place else loss, "jnp.log"),
        "prices",
    )
    clean, expected = build(jit, lambda grads: grads)
    for price in [2.0, 3.0, 4.0, 5.0]:
        clean(batch(price))
    for got, wanted in zip(values_of(state()), values_of(expected()), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("way", ["jax.jit, donating all", "nnx.jit", "nnx.jit, of trees"])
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
        raise_if(x, x > 9, wait=False)
        raise_if(x, x < 0, "negative")

    with pytest.warns(RuntimeWarning, match=rf"\.py:{line_of(step, 'negative')} waits"):
        assert failure(step, jnp.array(-1.0)).report.message == "negative"


def total(x):
    return raise_if(x, nonfinite, wait=False).sum()


@pytest.mark.parametrize(
    "call",
    [
        jax.vmap(jax.jit(total)),
        jax.grad(jax.jit(total)),
        jax.grad(tracefilter.jit(lambda x: raise_if(x, nonfinite).sum(), wait=False)),
        lambda x: jax.lax.map(total, x),
        lambda x: raise_if(x, nonfinite, wait=False),
        eqx.filter_jit(lambda x: total(eqx.error_if(x, x.ravel()[0] > 9, "large"))),
    ],
    ids=["vmap", "grad", "grad of ours", "bare loop", "eager", "error_if"],
)
def test_no_call_waits_in_silence(call):
    with pytest.warns(RuntimeWarning, match="in spite of wait=False") as caught:
        assert not failure(call, jnp.full((2, 3), jnp.nan)).deferred
    assert len(caught) == 1


def test_a_warning_that_is_an_error_changes_nothing():
    step, w = jax.jit(lambda w, x: w + total(x) * x, donate_argnums=0), jnp.ones(2)
    for _ in range(2):
        with pytest.raises(RuntimeWarning):
            step(w, jnp.ones(2))
    assert w.tolist() == [1, 1]


def test_it_waits_if_a_result_could_be_state_that_is_not_donated():
    def gradient(w, x):
        return raise_if(jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), nonfinite, wait=False)

    w, x = jnp.ones(3), jnp.full((2, 3), jnp.nan)
    for fn in gradient, lambda w, x: (w - gradient(w, x))[None], lambda w, x: w - gradient(w, x):
        with pytest.warns(RuntimeWarning, match="new value of w, which is not donated"):
            failure(jax.jit(fn), w, x)


def test_a_variable_that_the_call_adds_makes_it_wait():
    @nnx.jit
    def step(model, x):
        model.seen = nnx.Intermediate(raise_if(x, nonfinite, wait=False))

    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    with pytest.warns(RuntimeWarning, match=r"model\.seen"):
        failure(step, model, jnp.full(2, jnp.nan))
    assert not hasattr(model, "seen")


@pytest.mark.parametrize("donated", [(), 0])
def test_state_that_an_nnx_jit_returns_makes_it_wait(donated):
    @nnx.jit(donate_argnums=donated)
    def step(params, x):
        return jax.tree.map(lambda p: p - total(x), params)

    params = nnx.state(nnx.Linear(2, 2, rngs=nnx.Rngs(0)))
    with pytest.warns(RuntimeWarning, match="new value of the variable params"):
        assert not failure(step, params, jnp.full(5, jnp.nan)).deferred
    assert params["bias"][...].tolist() == [0, 0]


def test_the_constants_of_an_optimizer_do_not_make_an_nnx_step_wait():
    @nnx.jit(donate_argnums=(0, 1, 3))
    def step(model, optimizer, x, beta=None):
        value, grads = nnx.value_and_grad(lambda model: model(x).sum())(model)
        optimizer.update(model, raise_if(grads, nonfinite, wait=False))
        return value if beta is None else value * beta

    model, x = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), jnp.full(2, jnp.nan)
    optimizer = nnx.Optimizer(model, optax.inject_hyperparams(optax.adam)(0.1), wrt=nnx.Param)
    assert jnp.isnan(step(model, optimizer, x, None)) and failure(tracefilter.wait).deferred
    with pytest.warns(RuntimeWarning, match="new value of beta"):
        assert not failure(step, model, optimizer, x, jnp.float32(0.5)).deferred


def test_a_gradient_check_need_not_wait():
    @jax.jit(donate_argnums=0)
    def step(w):
        return w - jax.grad(
            lambda w: jnp.sqrt(tracefilter.raise_if_grad(w, nonfinite, wait=False))
        )(w)

    assert step(jnp.array(0.0)) == 0
    assert failure(tracefilter.wait).report.origin.cause == "no_derivative"


@pytest.mark.parametrize("jit", [jax.jit, eqx.filter_jit])
def test_a_call_returns_before_its_program_has_ended(jit):
    def slow(x, trips):
        return total(jax.lax.fori_loop(0, trips, lambda _, x: x @ x, x))

    step, x = jit(slow), jnp.eye(256)
    for _ in range(2):
        assert not step(x, jnp.int32(1000)).is_ready()


def test_wait_must_be_a_boolean():
    with pytest.raises(TypeError, match="wait must be True or False"):
        raise_if(1.0, False, wait="no")


def test_a_later_call_gets_the_error_of_jax():
    step = jax.jit(lambda x: raise_if(x, nonfinite, wait=False) + 1, donate_argnums=0)
    x = step(step(jnp.ones(2)))
    x.delete()
    with pytest.raises((RuntimeError, ValueError), match="deleted"):
        step(x)


def test_only_the_call_in_flight_keeps_its_arguments():
    step, most = jax.jit(total), 0
    gc.collect()
    for _ in range(12):
        step(jnp.zeros(12_345))
        most = max(most, sum(array.size == 12_345 for array in jax.live_arrays()))
    assert most == 1


def lowered_for_cuda(jit, **options):
    def step(state, x):
        grads = raise_if(jax.grad(lambda w: jnp.tanh(x @ w).sum())(state[0]), nonfinite, **options)
        updates, moments = OPTIMIZER.update(grads, state[1])
        return state[0] + updates, moments

    w = jnp.ones((64, 128))
    traced = jit(step).trace((w, OPTIMIZER.init(w)), jnp.ones((8, 64)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(("donated", "on_error"), [((), "warn"), (0, "warn"), (0, "raise")])
def test_on_a_gpu_it_has_no_branch_no_loop_and_no_statistics(donated, on_error):
    def jit(fn):
        return tracefilter.jit(fn, wait=False, donate_argnums=donated)

    text = lowered_for_cuda(jit, on_error=on_error)
    # An older JAX writes the choice of a platform as a branch on a constant, which XLA removes.
    choice = jax.jit(lambda x: jax.lax.platform_dependent(x, cpu=jnp.sin, default=jnp.cos))
    constant = choice.trace(1.0).lower(lowering_platforms=("cuda",)).as_text()
    allowed = re.findall("stablehlo.case", constant) if on_error == "raise" else []
    assert re.findall(r"stablehlo\.(?:while|case|if)|call @_reduce", text) == allowed


def test_on_a_gpu_a_warning_gathers_its_values_only_in_a_branch():
    text = lowered_for_cuda(lambda fn: jax.jit(fn, donate_argnums=0), on_error="warn")
    main = text[: text.index("func.func private")]
    before, _, rest = main.partition('"stablehlo.case"')
    assert "call @_reduce" in rest and "call @_reduce" not in before


def test_the_form_for_a_gpu_gives_the_same_report_and_state(monkeypatch):
    """The CPU runs it here, with no evidence gathered on the way."""
    monkeypatch.setattr("tracefilter._runtime.reporting.is_on_cpu", lambda flag: False)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *args, cpu, default: default(*args))
    check = lambda grads: raise_if(grads, nonfinite, wait=False)  # noqa: E731
    call, state = functional(lambda fn: jax.jit(fn, donate_argnums=0), check)
    call(batch(2.0))
    before = np.array(state()[0])
    call(batch(-1.0))
    report = failure(tracefilter.wait).report
    assert (report.leaves[0].count, report.origin.cause) == (3, "domain")
    np.testing.assert_array_equal(state()[0], before)
