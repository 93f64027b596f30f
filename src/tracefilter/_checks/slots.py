"""What a rewritten program remembers about a failure, and how shards agree on it."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._jax.jaxprs import varying

_NEVER = np.int32(2**31 - 1)


class Slot(NamedTuple):
    """All but `site` are `None` unless evidence is captured."""

    site: Any  # the number of the first check that failed, or 0
    failures: Any
    passes: Any  # how many checks passed before it, which orders the failures of shards
    evidence: Any


def empty_slot(size: int | None) -> Slot:
    zero = jnp.zeros((), np.int32)
    if size is None:
        return Slot(zero, None, None, None)
    return Slot(zero, zero, zero, jnp.zeros(size, np.uint8))


def varying_like(x: Array, like: Array) -> Array:
    result: Array = varying(x, axes=tuple(jax.typeof(like).mat.varying))
    return result


def first_of(earlier: Slot, later: Slot) -> Slot:
    kept: Slot = jax.tree.map(lambda a, b: jnp.where(earlier.site > 0, a, b), earlier, later)
    if earlier.evidence is None:
        return kept
    passes = earlier.passes + jnp.where(earlier.site > 0, 0, later.passes)
    return kept._replace(failures=earlier.failures + later.failures, passes=passes)


def first_across(slot: Slot, axes: tuple[Any, ...]) -> Slot:
    """The slot of the shard that failed first, on every shard."""
    if slot.evidence is None:
        return slot._replace(site=lax.pmax(slot.site, axes))
    failed = slot.site > 0
    passes = lax.pmin(jnp.where(failed, slot.passes, _NEVER), axes)
    shard = lax.axis_index(axes)
    chosen = shard == lax.pmin(jnp.where(failed & (slot.passes == passes), shard, _NEVER), axes)

    def share(x: Array) -> Array:
        shared: Array = lax.psum(jnp.where(chosen, x, jnp.zeros_like(x)), axes)
        return shared

    site = share(slot.site)
    nothing = lambda: varying_like(jnp.zeros(slot.evidence.shape, np.uint8), site)  # noqa: E731
    evidence = lax.cond(site > 0, lambda: share(slot.evidence), nothing)
    passes = jnp.where(site > 0, passes, lax.pmax(slot.passes, axes))
    return Slot(site, lax.psum(slot.failures, axes), passes, evidence)
