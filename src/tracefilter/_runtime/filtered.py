"""How `tracefilter.filter_jit` packs a call and its output for JAX: arrays apart from the rest."""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import equinox
import jax
from jax.tree_util import PyTreeDef

from .._compat.types import Values
from .._trees.arguments import split_call
from .._trees.leaves import Leaf, PyTree
from .._trees.skeleton import Skeleton, take_out


@jax.tree_util.register_static
@dataclass(frozen=True)
class Rest:
    """A skeleton that can key JAX's caches. Types count, so that 1, 1.0 and True compile apart."""

    treedef: PyTreeDef
    leaves: tuple[Leaf, ...]
    types: tuple[type, ...]

    @classmethod
    def of(cls, skeleton: Skeleton) -> "Rest":
        return cls(skeleton.treedef, skeleton.leaves, tuple(map(type, skeleton.leaves)))

    def fill(self, arrays: Values) -> PyTree:
        return Skeleton(self.treedef, self.leaves).fill(arrays)


def pack_output(tree: PyTree) -> tuple[Values, Rest]:
    skeleton, arrays = take_out(tree, equinox.is_array)
    return arrays, Rest.of(skeleton)


def unpack_output(parts: tuple[Values, Rest]) -> PyTree:
    arrays, rest = parts
    return rest.fill(arrays)


def pack_call(
    fn: object, args: Sequence[object], kwargs: Mapping[str, object], first_donated: int | None
) -> tuple[Values, Values, Rest]:
    """The arrays to keep, those to donate, and the rest. A function's own arrays are kept."""
    call = split_call(fn, args, kwargs, equinox.is_array)
    kept = len(call.arrays) if first_donated is None else call.count_arrays_before(first_donated)
    return call.arrays[:kept], call.arrays[kept:], Rest.of(call.skeleton)


def is_packed_call(args: Sequence[object]) -> bool:
    """Whether `pack_call` made these arguments."""
    return len(args) == 3 and isinstance(args[2], Rest)


def unpack_call(kept: Values, donated: Values, rest: Rest) -> PyTree:
    """The function, its positional arguments and its keyword arguments."""
    fn, args, kwargs = rest.fill([*kept, *donated])
    return fn() if isinstance(fn, weakref.ref) else fn, args, kwargs
