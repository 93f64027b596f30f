"""The size of each leaf, found in the same pass that tests whether it is finite.

A size is the mean magnitude, as a float32. It is finite exactly if the whole leaf is. Sums are what
XLA reduces fastest, and each term is scaled down first, so that finite ones cannot overflow.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._jax.types import Values
from ..._trees.leaves import is_inexact, is_numeric
from ..._trees.skeleton import fill_traced
from ..check import Check, Operands
from .finiteness import GROUP, LARGE, ROW, SMALL
from .platforms import Forms

_LARGEST = np.finfo(np.float32).max


def name_sizes(check: Check, operands: Operands) -> tuple[list[str], list[str]]:
    """The paths of the leaves that `measure_check` measures, and the names of its values."""
    leaves = zip(check.paths, operands.leaves, strict=True)
    paths = [path for path, leaf in leaves if is_inexact(leaf.dtype)]
    return paths, list(_find_scalars(check, operands))


def measure_check(check: Check, operands: Operands) -> tuple[Array, Array]:
    """The sizes of its floating-point leaves, and the scalars among its `values`."""
    sizes = measure([leaf for leaf in operands.leaves if is_inexact(leaf.dtype)])
    scalars = [x.astype(np.float32).reshape(1) for x in _find_scalars(check, operands).values()]
    return sizes, jnp.concatenate([sizes, *scalars])


def _find_scalars(check: Check, operands: Operands) -> dict[str, Array]:
    given = fill_traced(check.values, operands.values)
    return {
        name: x
        for name, x in given.items()
        if any(x is traced for traced in operands.values)
        and is_numeric(x.dtype)
        and x.dtype.kind != "c"
        and math.prod(x.shape) == 1
    }


def measure(leaves: Sequence[Array]) -> Array:
    """One size for each of these floating-point arrays."""
    blank = jnp.zeros(len(leaves), np.float32)
    if not leaves:
        return blank
    if all(jax.typeof(x).sharding.mesh.empty for x in leaves):
        return _FORMS(blank, *leaves)[0]
    return _anywhere(blank, *leaves)[0]


def any_nonfinite_size(sizes: Array) -> Array:
    return ~jnp.isfinite(sizes).all()


def _anywhere(blank: Array, *leaves: Array) -> Values:
    return [jnp.stack([_finish(_scale(x, x.size).sum()) for x in leaves])]


def _on_one_cpu(blank: Array, *leaves: Array) -> Values:
    """Small leaves of one type share a kernel. That would move data if they were sharded."""
    alike = defaultdict[object, list[int]](list)
    for number, x in enumerate(leaves):
        alike[(x.shape, x.dtype) if x.size <= SMALL else number].append(number)
    order, parts = list[int](), []
    for numbers in alike.values():
        for start in range(0, len(numbers), GROUP):
            order += numbers[start : start + GROUP]
            parts.append(_finish(_sum_each([leaves[n] for n in numbers[start : start + GROUP]])))
    sizes = jnp.concatenate(parts)
    return [sizes if order == sorted(order) else sizes[np.argsort(order)]]


_FORMS = Forms(_on_one_cpu, _anywhere, one_device=True)


def _sum_each(alike: list[Array]) -> Array:
    count = alike[0].size
    if count <= LARGE:
        return _scale(jnp.stack([x.ravel() for x in alike]), count).sum(1)
    # Rows are reduced in parallel. With two operands, XLA needs no temporary for the input.
    flat, whole = _scale(alike[0].ravel(), count), count // ROW * ROW
    rows, zero = flat[:whole].reshape(-1, ROW), np.zeros((), flat.dtype)
    first, second = lax.reduce(
        (rows, rows), (zero, zero), lambda a, b: (a[0] + b[0], a[1] + b[1]), (1,)
    )
    return (jnp.maximum(first, second).sum() + flat[whole:].sum()).reshape(1)


def _scale(x: Array, count: int) -> Array:
    """The magnitudes, such that `count` of them add up to a quarter of their mean."""
    factor = 0.25 / max(count, 1)
    if jnp.issubdtype(x.dtype, np.complexfloating):
        return jnp.abs(x * factor)
    return jnp.abs(x if x.dtype == np.float64 else x.astype(np.float32)) * factor


def _finish(quarter: Array) -> Array:
    """A finite size stays finite, even if it is beyond float32."""
    size = jnp.where(jnp.isfinite(quarter), jnp.minimum(quarter, _LARGEST / 4) * 4, quarter)
    return size.astype(np.float32)
