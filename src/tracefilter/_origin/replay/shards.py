"""Inside a `shard_map`, a value of the replay is stacked: it has a first axis for the shards."""

import math
from collections.abc import Callable, Hashable, Sequence

import jax
import numpy as np
from jax import Array, P

from ..._compat.equations import ShardMap
from ..._compat.geometry import Index
from ..._compat.types import Rule, Values
from ..._trees.leaves import PyTree, is_ref

Coordinates = dict[Hashable, int]


def count(mapped: ShardMap) -> int:
    return math.prod(_sizes(mapped, mapped.axes))


def coordinates(mapped: ShardMap, shard: int) -> Coordinates:
    return _unravel(mapped, mapped.axes, shard)


def number(mapped: ShardMap, found: Coordinates) -> int:
    return _ravel(mapped, mapped.axes, found)


def on_each(mapped: ShardMap, fn: Rule, in_specs: object = None) -> Rule:
    """`fn`, run on every shard. Its results are stacked, as are its arguments with no specs."""

    def local(*args: PyTree) -> PyTree:
        args = args if in_specs else jax.tree.map(lambda x: x[0], args)
        return jax.tree.map(lambda x: jax.lax.expand_dims(x, [0]), fn(*args))

    def run(*args: PyTree) -> PyTree:
        args = args if in_specs else jax.tree.map(spread, args)
        return jax.shard_map(
            local,
            mesh=mapped.mesh,
            in_specs=in_specs or P(mapped.axes),
            out_specs=P(mapped.axes),
            axis_names=frozenset(mapped.axes),
            check_vma=mapped.check_vma,
        )(*args)

    def spread(x: Array) -> Array:
        """An explicit axis is not split for us, and some arguments come from the host."""
        explicit = tuple(axis for axis in mapped.axes if axis in mapped.mesh.explicit_axes)
        if explicit and not any(jax.typeof(x).sharding.spec):
            x = jax.sharding.reshard(x, jax.NamedSharding(mapped.mesh, P(explicit)))
        return x

    return run


def stacker(mapped: ShardMap) -> Callable[[Values], Values]:
    """From the operands of a `shard_map` to the stacked inputs of its body.

    A Ref cannot be stacked, and the replay refuses to read one, so a zero takes its place.
    """

    def without_refs(args: Values) -> Values:
        return [jax.numpy.zeros(()) if is_ref(x) else x for x in args]

    return on_each(mapped, without_refs, (list(mapped.in_specs),))


def same_on_all(mapped: ShardMap | None, x: PyTree) -> PyTree:
    return x if mapped is None else np.broadcast_to(x, (count(mapped), *np.shape(x)))


def split(mapped: ShardMap, spec: P, shape: Index, index: Index) -> tuple[int, Index]:
    """The shard that holds an element of a result, and the index there. `shape` is a shard's."""
    found = dict.fromkeys(mapped.axes, 0)
    for names, size, i in zip(spec, shape, index, strict=False):
        found |= _unravel(mapped, _manual(mapped, names), i // size)
    local = tuple(i % size for i, size in zip(index, shape, strict=True))
    return number(mapped, found), local


def join(mapped: ShardMap, spec: P, shape: Index, shard: int, index: Index) -> Index:
    """The index in an operand of an element on one shard."""
    found, whole = coordinates(mapped, shard), list(index)
    for axis, names in enumerate(spec):
        whole[axis] += shape[axis] * _ravel(mapped, _manual(mapped, names), found)
    return tuple(whole)


def _manual(mapped: ShardMap, names: object) -> list[Hashable]:
    return [x for x in (names if isinstance(names, tuple) else [names]) if x in mapped.axes]


def _sizes(mapped: ShardMap, axes: Sequence[Hashable]) -> list[int]:
    return [mapped.mesh.shape[axis] for axis in axes]


def _unravel(mapped: ShardMap, axes: Sequence[Hashable], number: int) -> Coordinates:
    return dict(zip(axes, map(int, np.unravel_index(number, _sizes(mapped, axes))), strict=True))


def _ravel(mapped: ShardMap, axes: Sequence[Hashable], found: Coordinates) -> int:
    return (
        int(np.ravel_multi_index([found[axis] for axis in axes], _sizes(mapped, axes)))
        if axes
        else 0
    )
