"""`tracefilter.jit` looks like `jax.jit` from outside."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from support import failure, nnx

import tracefilter
from tracefilter import raise_if

X = jnp.ones(2)


def step(x):
    return {"y": raise_if(x, x < 0), "n": (x.sum(),)}


@pytest.mark.parametrize("options", [{}, {"donate_argnums": 0}])
def test_each_stage_describes_the_users_output(options):
    def stages(jit):
        traced = jit(step, **options).trace(X)
        return traced, traced.lower(), traced.lower().compile()

    for ours, theirs in zip(stages(tracefilter.jit), stages(jax.jit), strict=True):
        assert (ours.out_info, ours.out_tree) == (theirs.out_info, theirs.out_tree)
    assert ours.output_shardings == theirs.output_shardings
    assert ours(X + 1)["n"] == (4,)
    assert failure(ours, -X).report.leaves[0].count == 2
    assert tracefilter.jit(step).eval_shape(X) == jax.eval_shape(step, X)
    compiled = tracefilter.filter_jit(lambda x: (step(x), "text")).lower(X).compile()
    assert compiled(X)[1] == "text"


def test_clear_cache():
    traces = []
    fn = tracefilter.jit(lambda x: traces.append(1) or step(x))
    fn(X), fn(X), fn.trace(X)
    fn.clear_cache()
    fn(X)
    assert len(traces) == 2


def branching(x):
    return x if x[0] > 0 else -x


@pytest.mark.parametrize(
    ("fn", "options", "x"),
    [
        (step, {"out_shardings": (None, None)}, X),
        (step, {"in_shardings": (None, None)}, X),
        (step, {"static_argnums": 3}, X),
        (step, {}, "text"),
        (branching, {}, X),
        (lambda x: "text", {}, X),
    ],
)
def test_jaxs_messages_are_its_own(fn, options, x):
    texts = []
    for jit in (tracefilter.jit, jax.jit):
        with pytest.raises((TypeError, ValueError)) as caught:
            jit(fn, **options)(x)
        texts.append(re.sub(r"0x\w+", "", str(caught.value)).split("This value became")[0])
    assert texts[0] == texts[1]


def test_a_users_error_is_not_taken_for_xlas():
    traces = []

    def unfinished(x):
        traces.append(1)
        raise ValueError("TODO: write this")

    with pytest.raises(ValueError, match="TODO"):
        tracefilter.jit(unfinished)(X)
    assert traces == [1]


def train(model, x):
    model.bias[...] += x.sum()
    return model(x)


@pytest.mark.parametrize("jit", [tracefilter.jit, tracefilter.filter_jit])
def test_a_change_in_place_is_not_lost_in_silence(jit):
    model = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for fn in (jit(train), jax.jit(jit(lambda model, x: train(model, x)))):
        with pytest.warns(
            RuntimeWarning, match=r"changes model\.bias.* in place.*nnx\.jit"
        ) as caught:
            fn(model, X)
        assert [warning.filename for warning in caught] == [__file__]
    # These lose nothing.
    assert jit(lambda model, x: (train(model, x), model)[1])(model, X).bias[0] == 2
    assert jit(lambda state: state.update(a=state["a"] + 1) or state["a"] * 2)({"a": X})[0] == 4
    jit(lambda model, x: model(x))(eqx.nn.Linear(2, 2, key=jax.random.key(0)), X)
