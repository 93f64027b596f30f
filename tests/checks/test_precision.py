"""A check sees each value in its own type, whether that is wider or narrower than float32."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import WAYS, by_callback, failure

import tracefilter
from tracefilter import nonfinite, raise_if


@pytest.mark.parametrize("size", [2, 5000, 300_000])
@pytest.mark.parametrize("pred", [nonfinite, lambda x: x > 1e305], ids=["nonfinite", "a bound"])
def test_a_float64_array_after_its_block(size, pred):
    with jax.enable_x64():
        good = jnp.full(size, 1e300)
        bad = good.at[1].set(jnp.inf)
    assert raise_if(good, pred) is good
    [leaf] = failure(raise_if, bad, pred).report.leaves
    assert (leaf.indices, leaf.summary.dtype, leaf.summary.max) == (((1,),), "float64", 1e300)


def widening(x, repeats=1):
    with jax.enable_x64():
        e = raise_if(jnp.exp(jnp.tile(x.astype("float64"), repeats)), nonfinite)
        return jnp.log(e[:2]).astype("float32")


PROGRAMS = {
    "small": widening,
    "large": lambda x: widening(x, 3000),
    "in a loop": lambda x: jax.lax.map(widening, x[None])[0],
}
CALLS = {name: WAYS[name] for name in ["eager", "jax.jit", "collect"]} | {
    "callback": by_callback,
    "donating": lambda fn: jax.jit(fn, donate_argnums=0),
}


@pytest.mark.parametrize("way", CALLS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_block_inside_a_function(way, name):
    fn = CALLS[way](PROGRAMS[name])
    np.testing.assert_allclose(fn(jnp.array([100.0, 1.0])), [100, 1])
    [leaf] = failure(fn, jnp.array([100.0, 1000.0])).report.leaves
    assert (leaf.indices[0], leaf.summary.dtype) == ((1,), "float64")
    assert leaf.summary.max == pytest.approx(np.exp(100))


def test_a_failure_that_is_raised_after_the_block_has_ended():
    with jax.enable_x64():
        step = jax.jit(lambda x: raise_if(jnp.exp(x), nonfinite, wait=False).sum())
        step(np.array([100.0, 1000.0]))
    report = failure(tracefilter.wait).report
    assert (report.leaves[0].indices, report.origin.operands) == (((1,),), (1000.0,))


def scaled(x, dtype):
    return raise_if((x * 32768).astype(dtype), nonfinite)


@pytest.mark.parametrize("size", [8, 5000, 300_000])
@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "float8_e5m2"])
def test_the_overflow_of_a_cast(size, dtype):
    """This can fail only on a GPU, where XLA removes a cast that is cast straight back."""
    x = jnp.zeros(size).at[3].set(4)
    [leaf] = failure(jax.jit(scaled, static_argnums=1), x, dtype).report.leaves
    assert (leaf.indices, leaf.summary.nan + leaf.summary.posinf) == (((3,),), 1)


@pytest.mark.parametrize("wrap", [lambda fn: fn, tracefilter.collect], ids=["sizes", "evidence"])
def test_no_cast_is_cast_straight_back_for_a_gpu(wrap):
    traced = jax.jit(wrap(lambda x: scaled(x, "float16"))).trace(jnp.ones(5000))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    widened = 0
    for function in text.split("func.func"):
        for name in re.findall(r"convert (%\w+) : \(tensor<5000xf16>\) -> \S+f32>", function):
            assert re.search(f"{name} = stablehlo.(abs|optimization_barrier)", function)
            widened += 1
    assert widened
