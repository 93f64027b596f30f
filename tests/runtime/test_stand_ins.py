"""After a failed call that did not wait, its results are the old state, each in its own place."""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import pytest
from support import failure

import tracefilter
from tracefilter import CheckError, nonfinite, raise_if

NAN = jnp.nan


def vectors(*values):
    return tuple(jnp.full(2, value, "float32") for value in values)


def firsts(tree):
    return [float(x.ravel()[0]) for x in jax.tree.leaves(tree)]


def after_a_failure(fn, *args, donated=0, **kwargs):
    """The results of a call that returns, and whose failure comes later."""
    with warnings.catch_warnings(action="ignore"):  # Some buffers are not usable.
        results = tracefilter.jit(fn, donate_argnums=donated, wait=False)(*args, **kwargs)
    failure(tracefilter.wait)
    return results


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

    def step(params, moments, x, rate):
        loss, grads = jax.value_and_grad(lambda p: (p["w"] * p["b"]).sum() * jnp.log(x).sum())(
            params
        )
        updates, moments = adam.update(raise_if(grads, nonfinite), moments)
        params = jax.tree.map(lambda p, u: p + rate * u, params, updates)
        return {"loss": loss, "state": (moments, params)}

    params = dict(zip("bw", vectors(3, 4), strict=True))
    results = after_a_failure(step, params, adam.init(params), -jnp.ones(3), 0.5, donated=(0, 1))
    assert firsts(results["state"]) == [0, 0, 0, 0, 0, 3, 4]
    assert jnp.isnan(results["loss"])


def momentum(w, m, x):
    m = m / 2 + raise_if(x, nonfinite)
    return w - m, m


@pytest.mark.parametrize("donated", [(0, 1), 0, 1])
def test_arguments_of_one_type_go_by_their_order(donated):
    w, m = vectors(1, 7)
    assert firsts(after_a_failure(momentum, m=m, w=w, x=NAN, donated=donated)) == [1, 7]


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
    "a constructor that computes": lambda a, b, x: tuple(map(Doubled, momentum(a, b, x))),
}


@pytest.mark.parametrize("donated", [(0, 1), 0])
@pytest.mark.parametrize("name", UNCERTAIN)
def test_a_call_waits_if_that_is_not_certain(name, donated):
    step, state = (
        tracefilter.jit(UNCERTAIN[name], donate_argnums=donated, wait=False),
        vectors(1, 7),
    )
    with pytest.raises(CheckError):
        step(*state, NAN)
    assert firsts(state) == [1, 7]


def test_state_that_comes_back_in_another_structure_makes_it_wait():
    fn = lambda state, x: momentum(state["w"], state["m"], x)  # noqa: E731
    state = dict(zip("mw", vectors(7, 1), strict=True))
    with pytest.raises(CheckError):
        tracefilter.jit(fn, donate_argnums=0, wait=False)(state, NAN)
    assert firsts(state) == [7, 1]


def test_under_watch_a_donating_call_waits():
    state = vectors(0, 1)
    with tracefilter.watch(), pytest.raises(CheckError):
        tracefilter.jit(leapfrog, donate_argnums=0, wait=False)(state, NAN)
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
