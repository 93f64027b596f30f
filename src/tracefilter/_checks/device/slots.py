"""A slot is what a rewritten program remembers about a failure. Shards agree on one here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..._jax.jaxprs import varying
from ..._jax.lowering import replicated
from ..._jax.types import AxisNames, Values
from ..._trees.leaves import PyTree
from .fusion import TESTS_PER_KERNEL, cut
from .platforms import Forms

_NEVER = np.int32(2**31 - 1)


class Slot(NamedTuple):
    """All but `number` are `None` unless evidence is captured."""

    number: Array  # of a check that failed, or 0; with evidence, of the first
    failures: Any
    passes: Any  # how many checks passed before it, which orders the failures of shards
    evidence: Any


def empty_slot(size: int | None) -> Slot:
    zero = jnp.zeros((), np.int32)
    if size is None:
        return Slot(zero, None, None, None)
    return Slot(zero, zero, zero, jnp.zeros(size, np.uint8))


def mark(slot: Slot, number: int, failed: Array) -> Slot:
    """Keep the lowest number of a check that failed."""
    one = np.uint32(1)  # Less one, 0 wraps round to the largest number.
    new = lax.select(failed, np.uint32(number - 1), np.uint32(2**32 - 1))
    first = (lax.min(slot.number.astype(np.uint32) - one, new) + one).astype(np.int32)
    return slot._replace(number=first if number % TESTS_PER_KERNEL else cut(first))


def count(slot: Slot, number: int, failed: Array) -> Slot:
    """Count a failure, and keep the number of its check if it is the first."""
    first = jnp.where(failed & (slot.number == 0), np.int32(number), slot.number)
    failures = slot.failures + failed.astype(np.int32)
    passes = slot.passes + (first == 0).astype(np.int32)
    if number % TESTS_PER_KERNEL == 0:
        first, failures, passes = cut(first), cut(failures), cut(passes)
    return Slot(first, failures, passes, slot.evidence)


def record(
    slot: Slot,
    number: int,
    failed: Array,
    gather: Callable[..., Array],
    *operands: PyTree,
    only_on_cpu: bool = False,
) -> Slot:
    """Count a failure, and keep the evidence `gather(*operands)` if it is the first."""

    def padded(*operands: PyTree) -> Array:
        vector = gather(*operands)
        return jnp.pad(vector, (0, size - vector.size))

    def keep(usual: Array, is_first: Array, *leaves: Array) -> Values:
        return [_rarely(is_first, usual, padded, *jax.tree.unflatten(structure, leaves))]

    def keep_nothing(usual: Array, is_first: Array, *leaves: Array) -> Values:
        return [usual]

    size, is_first = slot.evidence.size, failed & (slot.number == 0)
    leaves, structure = jax.tree.flatten(operands)
    [evidence] = Forms(keep, keep_nothing if only_on_cpu else keep)(
        slot.evidence, is_first, *leaves
    )
    return count(slot, number, failed)._replace(evidence=evidence)


def _rarely(pred: Array, usual: Array, compute: Callable[..., Array], *operands: PyTree) -> Array:
    """`compute(*operands) if pred else usual`, by a conditional, so that it is rarely computed."""
    result: Array = lax.cond(
        pred, lambda: replicated(varying_like(compute(*operands), usual)), lambda: usual
    )
    return result


def varying_like(x: Array, like: Array) -> Array:
    return varying(x, tuple(jax.typeof(like).mat.varying))


def first_of(earlier: Slot, later: Slot) -> Slot:
    kept: Slot = jax.tree.map(lambda a, b: jnp.where(earlier.number > 0, a, b), earlier, later)
    if earlier.evidence is None:
        return kept
    passes = earlier.passes + jnp.where(earlier.number > 0, 0, later.passes)
    return kept._replace(failures=earlier.failures + later.failures, passes=passes)


def first_across(slot: Slot, axes: AxisNames) -> Slot:
    """The slot of the shard that failed first, on every shard."""
    if slot.evidence is None:
        return slot._replace(number=lax.pmax(slot.number, axes))
    failed = slot.number > 0
    passes = lax.pmin(jnp.where(failed, slot.passes, _NEVER), axes)
    shard = lax.axis_index(axes)
    chosen = shard == lax.pmin(jnp.where(failed & (slot.passes == passes), shard, _NEVER), axes)

    def share(x: Array, chosen: Array) -> Array:
        shared: Array = lax.psum(jnp.where(chosen, x, jnp.zeros_like(x)), axes)
        return shared

    first = share(slot.number, chosen)
    nothing = varying_like(jnp.zeros(slot.evidence.shape, np.uint8), first)
    evidence = _rarely(first > 0, nothing, share, slot.evidence, chosen)
    passes = jnp.where(first > 0, passes, lax.pmax(slot.passes, axes))
    return Slot(first, lax.psum(slot.failures, axes), passes, evidence)
