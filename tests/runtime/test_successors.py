"""After a failed call that did not wait, its results are the old state, each in its own place."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import failure

import tracefilter
from tracefilter import CheckError, nonfinite, raise_if

NAN = jnp.nan
pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")


def vectors(*values):
    return tuple(jnp.full(2, value, "float32") for value in values)


def firsts(tree):
    return [float(x.ravel()[0]) for x in jax.tree.leaves(tree)]


def after_a_failure(fn, *args, donated=0, **kwargs):
    """The results of a call that returns, and whose failure comes later."""
    results = tracefilter.jit(fn, donate_argnums=donated, wait=False)(*args, **kwargs)
    assert failure(tracefilter.wait).deferred
    return results


def why_it_waits(step, *args):
    """The warning of a call that raises its own failure, and leaves its arguments alive."""
    with pytest.warns(RuntimeWarning) as caught:
        assert not failure(step, *args).deferred
        assert not failure(step, *args).deferred
    assert not any(x.is_deleted() for x in jax.tree.leaves(args) if isinstance(x, jax.Array))
    [warning] = [x for x in caught if x.category is RuntimeWarning]
    return str(warning.message)


def leapfrog(levels, force):
    before, now = levels
    return now, 2 * now - before + raise_if(force, nonfinite)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tracefilter.jit(leapfrog, donate_argnums=0, wait=False),
        lambda: tracefilter.filter_jit(leapfrog, donate="all", wait=False),
        lambda: (
            tracefilter.jit(leapfrog, donate_argnums=0, wait=False)
            .lower(vectors(0, 1), 0.0)
            .compile()
        ),
    ],
    ids=["jit", "filter_jit", "ahead of time"],
)
def test_a_leapfrog_step_keeps_its_levels_in_order(build):
    step, levels = build(), vectors(0, 1)
    for expected in [0, 1], [1, 2]:  # through Python, and then through C++
        levels = step(levels, jnp.asarray(NAN))
        assert failure(tracefilter.wait).report.origin.argument == "force"
        assert firsts(levels) == expected
        levels = step(levels, jnp.asarray(0.0))
        tracefilter.wait()


def test_the_arguments_may_come_back_in_any_order_and_nesting():
    adam = optax.adam(0.1)

    def step(params, moments, x):
        loss, grads = jax.value_and_grad(lambda p: (p["w"] * p["b"]).sum() * jnp.log(x).sum())(
            params
        )
        updates, moments = adam.update(raise_if(grads, nonfinite), moments)
        params = jax.tree.map(lambda p, u: p + u / 2, params, updates)
        return {"loss": loss, "state": (moments, params)}

    params = dict(zip("bw", vectors(3, 4), strict=True))
    results = after_a_failure(step, params, adam.init(params), -jnp.ones(3), donated=(0, 1))
    assert firsts(results["state"]) == [0, 0, 0, 0, 0, 3, 4]
    assert jnp.isnan(results["loss"])


def momentum(w, m, x):
    m = m / 2 + raise_if(x, nonfinite)
    return w - m, m


def test_arrays_of_one_type_keep_their_places_in_one_argument():
    def step(state, x):
        return dict(zip("wm", momentum(state["w"], state["m"], x), strict=True))

    state = dict(zip("mw", vectors(7, 1), strict=True))
    assert firsts(after_a_failure(step, x=NAN, state=state)) == [7, 1]


def test_every_other_result_is_blank_even_if_it_was_right():
    def step(w, x):
        early = {
            "mean": w.mean(),
            "count": jnp.arange(1, 5),
            "wide": jnp.tile(w, 4).astype(complex),
        }
        return w - raise_if(x, nonfinite).sum(), early

    w, early = after_a_failure(step, *vectors(4), jnp.full(3, NAN))
    assert (w.tolist(), early["count"].tolist()) == ([4, 4], [0] * 4)
    assert jnp.isnan(early["mean"]) and jnp.isnan(early["wide"]).all()


def test_a_function_with_no_state_does_not_wait():
    predict = lambda w, x: raise_if(jnp.log(x @ w), nonfinite)  # noqa: E731
    y = after_a_failure(predict, jnp.eye(3, 2), jnp.array([1.0, -2.0, 3.0]), donated=())
    assert jnp.isnan(y).all()


def predict(params, x):
    return raise_if(jnp.log(x @ params["w"]), nonfinite, wait=False)


def penalised(params, x, beta):
    value, grads = jax.value_and_grad(lambda p: (x * p["w"] + beta * p["w"] ** 2).sum())(params)
    return {"w": params["w"] - raise_if(grads, nonfinite, wait=False)["w"]}, value


@pytest.mark.parametrize(
    "jit", [jax.jit, eqx.filter_jit, lambda fn: eqx.filter_jit(fn, donate="all")]
)
def test_an_input_is_never_returned_as_the_prediction(jit):
    text = why_it_waits(jit(lambda params, x: predict(params, x)), {"w": jnp.eye(3)}, -jnp.ones(3))
    assert "its result" in text and "new value of x" in text


@pytest.mark.parametrize(
    "jit", [lambda fn: jax.jit(fn, donate_argnums=0), lambda fn: eqx.filter_jit(fn, donate="all")]
)
def test_a_hyperparameter_is_never_returned_as_the_loss(jit):
    step = jit(lambda params, x, beta: penalised(params, x, beta))
    text = why_it_waits(step, {"w": jnp.ones(3)}, jnp.full((4, 3), NAN), jnp.float32(0.001))
    assert "result [1]" in text and "beta" in text


def test_the_warning_and_its_advice():
    params, x, beta = {"w": jnp.ones(3)}, jnp.full((4, 3), NAN), jnp.float32(0.5)
    assert why_it_waits(jax.jit(penalised, donate_argnums=0), params, x, beta) == (
        "penalised waits for its checks in spite of wait=False, because its result [1] could be "
        "the new value of beta, which is not donated. If it is, donate it. If it is not, close "
        "over beta, or pass it in one donated tuple with the state and return it there unchanged."
    )

    def together(state, x):
        params, value = penalised(state[0], x, state[1])
        return (params, state[1]), value

    params, value = after_a_failure(lambda params, x: penalised(params, x, beta), params, x)
    state, other = after_a_failure(together, (params, beta), x)
    assert firsts(state) == [1, 0.5] and jnp.isnan(value) and jnp.isnan(other)


@pytest.mark.parametrize("mode", ["off", "auto"])
def test_it_waits_if_the_old_state_is_not_kept(monkeypatch, mode):
    monkeypatch.setenv("TRACEFILTER_RESTORE", mode)
    step = jax.jit(lambda w: raise_if(jnp.cumsum(w), nonfinite, wait=False), donate_argnums=0)
    with pytest.warns(RuntimeWarning, match="TRACEFILTER_RESTORE=on"):
        assert not failure(step, jnp.full(9, NAN)).deferred


def test_an_argument_like_the_state_is_told_apart_by_a_tuple():
    def apply(params, update):
        return jax.tree.map(jnp.subtract, params, raise_if(update[0], nonfinite))

    assert firsts(after_a_failure(apply, vectors(1, 2), (vectors(3, NAN),))) == [1, 2]


def test_state_that_passes_through_arrays_of_another_size():
    def step(hidden, x):
        return jnp.ones((2, 5)) @ (jnp.ones((5, 2)) @ hidden + raise_if(x, nonfinite))

    assert firsts(after_a_failure(step, *vectors(4), NAN)) == [4]


def test_a_module_with_static_leaves():
    @tracefilter.filter_jit(donate="all", wait=False)
    def step(model, x):
        grads = eqx.filter_grad(lambda model: model(jnp.log(x)).sum())(model)
        return eqx.apply_updates(model, raise_if(grads, nonfinite)), "text"

    build = lambda: eqx.nn.MLP(2, 2, 2, 1, jnp.tanh, key=jax.random.key(0))  # noqa: E731
    model, _ = step(build(), -jnp.ones(2))
    failure(tracefilter.wait)
    assert eqx.tree_equal(model, build())


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Doubled:
    x: jax.Array

    def __post_init__(self):
        self.x = self.x * 2


UNCERTAIN = {
    "levels apart": lambda a, b, x: leapfrog((a, b), x),
    "levels apart, the other way": lambda a, b, x: leapfrog((b, a), x),
    "only the new level": lambda a, b, x: leapfrog((a, b), x)[1],
    "another order": lambda a, b, x: momentum(a, b, x)[::-1],
    "more results than arguments": lambda a, b, x: (*momentum(a, b, x), a * b),
    "fewer results than arguments": lambda a, b, x: momentum(a, b, x)[0],
    "two that are alike": momentum,
    "reshaped": lambda a, b, x: [y[None] for y in momentum(a, b, x)],
    "cast": lambda a, b, x: [y.astype("bfloat16") for y in momentum(a, b, x)],
    "a constructor that computes": lambda a, b, x: tuple(map(Doubled, momentum(a, b, x))),
}


@pytest.mark.parametrize("donated", [(0, 1), 0, 1, ()])
@pytest.mark.parametrize("name", UNCERTAIN)
def test_a_call_waits_if_that_is_not_certain(name, donated):
    fn, state = lambda a, b, x: UNCERTAIN[name](a, b, x), vectors(1, 7)
    why_it_waits(tracefilter.jit(fn, donate_argnums=donated, wait=False), *state, NAN)
    assert firsts(state) == [1, 7]


def test_state_that_comes_back_in_another_structure_makes_it_wait():
    fn = lambda state, x: momentum(state["w"], state["m"], x)  # noqa: E731
    state = dict(zip("mw", vectors(7, 1), strict=True))
    assert "state[" in why_it_waits(tracefilter.jit(fn, donate_argnums=0, wait=False), state, NAN)
    assert firsts(state) == [7, 1]


def test_under_watch_a_call_waits():
    state = vectors(0, 1)
    with tracefilter.watch():
        step = tracefilter.jit(leapfrog, donate_argnums=0, wait=False)
        assert "watch" in why_it_waits(step, state, NAN)
    assert firsts(state) == [0, 1]


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Positive:
    x: jax.Array

    def __post_init__(self):
        if not isinstance(self.x, jax.core.Tracer) and not self.x > 0:
            raise ValueError("not positive")


def test_a_constructor_that_refuses_a_blank_does_not_hide_the_failure():
    def fn(w, x):
        w = w + raise_if(x, nonfinite).sum()
        return w, Positive(w.sum())

    step, [w] = tracefilter.jit(fn, donate_argnums=0, wait=False), vectors(1)
    w, _ = step(w, jnp.ones(3))
    with pytest.raises(CheckError):
        step(w, jnp.full(3, NAN))
    assert firsts(w) == [4]
    with pytest.raises(ValueError, match="not positive"):
        step(w, jnp.full(3, -9.0))
