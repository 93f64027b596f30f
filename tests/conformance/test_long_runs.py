import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import WAYS, failure

from tracefilter import raise_if


def objects():
    gc.collect()
    return len(gc.get_objects()), len(jax.live_arrays())


@pytest.mark.parametrize("way", ["eager", "jax.jit", "tracefilter.jit", "collect"])
def test_failing_calls_keep_nothing(way):
    """After 1,000 more there are no more arrays, and less than one more object for each."""
    fn = WAYS[way](lambda x: raise_if(x, x < 0))

    def run(count):
        for i in range(count):
            failure(fn, jnp.full(8, -1.0 - i))
        return objects()

    before, after = run(200), run(1000)
    assert after[0] - before[0] < 1000
    assert after[1] <= before[1]


@pytest.mark.parametrize("way", ["jax.jit", "tracefilter.jit", "collect"])
def test_dropped_functions_are_freed(way):
    """With the arrays that they closed over, also after a failure."""

    def use():
        offset = jnp.arange(8.0)
        fn = lambda x: raise_if(x + offset, x < 0, "{o}", values={"o": offset})  # noqa: E731
        failure(WAYS[way](fn), -np.ones(8))
        return weakref.ref(fn), weakref.ref(offset)

    references = [reference for _ in range(3) for reference in use()]
    gc.collect()
    gc.collect()
    assert [reference() for reference in references] == [None] * 6


def test_too_many_leaves():
    """The error comes before any work, and names the remedy."""
    with pytest.raises(ValueError, match=r"10,001 leaves.*at most 10,000\. Stack"):
        raise_if([1.0] * 10_001, jnp.isnan)
