"""Whether a check fails. This is all that a passing check computes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._values.device import auto_sharded, is_inexact
from .check import Needs, Operands


def failed(operands: Operands, needs: Needs) -> Array:
    """One boolean: whether the check fails in any batch element."""
    result: Array = auto_sharded(lambda ops: failed_rows(ops, needs).any(), operands)
    return result


def failed_rows(operands: Operands, needs: Needs) -> Array:
    """One boolean for each batch element."""
    rank = operands.active.ndim
    if needs.nonfinite:
        found = [_any_nonfinite(x, rank) for x in operands.leaves if is_inexact(x.dtype)]
    else:
        found = [_any(mask, rank) for mask in operands.masks if mask is not None]
    rows = operands.active
    if found or needs.nonfinite:  # With no mask, `active` is the verdict.
        rows &= _fold(jnp.logical_or, found) if found else False
    batch = jnp.broadcast_shapes(*(x.shape[:rank] for x in jax.tree.leaves(operands)))
    return jnp.broadcast_to(rows, batch)


def _any(mask: Array, rank: int) -> Array:
    return mask.any(axis=tuple(range(rank, mask.ndim)))


def _any_nonfinite(x: Array, rank: int) -> Array:
    return _any(~jnp.isfinite(x), rank)


def _fold(combine: Callable[[Any, Any], Array], items: list[Array]) -> Array:
    return functools.reduce(combine, items)
