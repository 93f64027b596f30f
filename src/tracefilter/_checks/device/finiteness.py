"""Whether any of some arrays holds a NaN or an infinity, or any of some masks is true.

The forms for one CPU reshape and combine leaves, which would move data between devices if they
were sharded. `benchmarks/checks.py` measures them.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._compat.types import Values
from .fusion import either
from .platforms import Forms

SMALL = 1024  # elements, up to which starting a kernel costs more than running it
GROUP = 8
LARGE = 2**18
ROW = 4096


def any_nonfinite(leaves: Sequence[Array], worthwhile: Array | None = None) -> Array:
    """In a loop, pass a traced boolean that is false when the answer no longer matters."""
    wanted = jnp.asarray(True) if worthwhile is None else worthwhile
    if not leaves or not all(jax.typeof(x).sharding.mesh.empty for x in (wanted, *leaves)):
        return _anywhere(leaves)
    return _forms(looping=worthwhile is not None)(wanted, *leaves)[0]


def any_marked(masks: Sequence[Array]) -> Array:
    """Whether any element of some boolean arrays is true."""
    if not all(jax.typeof(x).sharding.mesh.empty for x in masks):
        return either([x.any() for x in masks])
    return _ANY_MARKED(jnp.asarray(False), *masks)[0]


def _few_kernels(masks: Sequence[Array]) -> Values:
    """Small masks of one shape are combined before they are reduced."""
    alike = defaultdict[object, list[Array]](list)
    for mask in masks:
        alike[mask.shape if isinstance(mask.size, int) and mask.size <= SMALL else id(mask)].append(
            mask
        )
    return [
        either(group[i : i + GROUP]).any()
        for group in alike.values()
        for i in range(0, len(group), GROUP)
    ]


_ANY_MARKED = Forms(
    lambda _, *masks: [either(_few_kernels(masks))],
    lambda _, *masks: [either([x.any() for x in masks])],
    one_device=True,
)


@functools.cache  # JAX lowers equal operations once.
def _forms(looping: bool) -> Forms:
    def on_one_cpu(wanted: Array, *leaves: Array) -> Values:
        return [_on_one_cpu(wanted, leaves, looping)]

    def any_nonfinite(wanted: Array, *leaves: Array) -> Values:
        return [_anywhere(leaves)]

    return Forms(on_one_cpu, any_nonfinite, one_device=True)


def _anywhere(leaves: Sequence[Array]) -> Array:
    return either([(~jnp.isfinite(x)).any() for x in leaves])


def _on_one_cpu(wanted: Array, leaves: Sequence[Array], looping: bool) -> Array:
    def test() -> Array:
        large = [x for x in leaves if isinstance(x.size, int) and x.size > SMALL]
        # A size is symbolic in a polymorphic export.
        small = [x for x in leaves if not isinstance(x.size, int) or x.size <= SMALL]
        found = [_in_rows(x) if x.size > LARGE else _by_sum(x) for x in large]
        return either(found + _few_kernels([~jnp.isfinite(x) for x in small]))

    if looping and all(isinstance(x.size, int) and x.size <= SMALL for x in leaves):
        # Without the branch, XLA computes the leaves a second time inside the test.
        result: Array = lax.cond(wanted, test, lambda: np.False_)
        return result
    return test()


def _by_sum(x: Array) -> Array:
    """Zero times anything but a finite number is NaN, and sums are what XLA reduces fastest."""
    if x.dtype not in (np.float32, np.float64):
        return (~jnp.isfinite(x)).any()
    return jnp.isnan((x * 0).sum())


def _in_rows(x: Array) -> Array:
    """Rows are reduced in parallel. With two operands, XLA needs no temporary for the input."""
    flat, whole = x.ravel(), x.size // ROW * ROW
    bad = (~jnp.isfinite(flat[:whole].reshape(-1, ROW))).astype(np.int32)
    zero = np.int32(0)
    first, second = lax.reduce(
        (bad, bad), (zero, zero), lambda a, b: (a[0] | b[0], a[1] | b[1]), (1,)
    )
    result: Array = (first | second).any() | (~jnp.isfinite(flat[whole:])).any()
    return result
