"""Bringing a donated array back to life."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
from jax import Array
from jax.experimental.layout import Format

from .. import private

_ArrayImpl = private.find("jax._src.array:ArrayImpl")


def is_deleted(x: Any) -> bool:
    return isinstance(x, Array) and not isinstance(x, jax.core.Tracer) and x.is_deleted()


def holder(x: Any) -> Any:
    """The array that holds the memory of `x`, which is another for a PRNG key."""
    return getattr(x, "_base_array", x)


def read_layouts(inputs: Sequence[Any], positions: Iterable[int]) -> dict[int, object]:
    """The layouts of some inputs, which must be read before they are donated."""
    arrays = {i: holder(inputs[i]) for i in positions}
    return {i: x.format.layout for i, x in arrays.items() if isinstance(x, _ArrayImpl)}


def revive(old: Any, new: Any, layout: Any = None) -> None:
    """Give the donated array `old` the memory of `new`, in its own type, sharding and `layout`."""
    old, new = holder(old), holder(new)
    if not new.sharding.is_equivalent_to(old.sharding, old.ndim):
        new = jax.device_put(new, old.sharding)
    if layout is not None and new.format.layout != layout:
        new = jax.device_put(new, Format(layout, old.sharding))
    old._replace_with(_ArrayImpl(old.aval, old.sharding, new._arrays, committed=old.committed))
    vars(old).pop("addressable_shards", None)  # JAX's cache of the shards that were deleted
