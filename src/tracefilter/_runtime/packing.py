"""The results of a program with checks, as the one flat list that XLA returns.

The list starts with the results of the original. Then comes the flag, an int32 that is not 0 if the
call needs attention, and then the leaves of the side results. Each result costs time, so the sizes
for the history travel behind the flag, in the same array.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array

from .._compat import jaxprs
from .._compat.lowering import replicated
from .._compat.types import AnyJaxpr, Values


class Returned(NamedTuple):
    """What a program with checks returns. The user sees only its `results`."""

    results: Values
    flag: Array
    sides: dict[str, Any]  # pytrees by name, which the host reads if it wants them
    sizes: Sequence[Array] = ()  # vectors of float32. Once they are packed, `flag` holds them.


class Packing:
    """`run`, which stands in for the jaxpr `original`, traced to a jaxpr with flat results."""

    def __init__(self, original: AnyJaxpr, run: Callable[[Sequence[Array]], Returned]) -> None:
        def packed(*args: Array) -> Values:
            returned = run(args)
            side_leaves, self._sides = jax.tree.flatten(returned.sides)
            return [*returned.results, _join(returned.flag, returned.sizes), *side_leaves]

        self.jaxpr = jaxprs.retrace(original, packed)
        self._count = len(original.out_avals)

    def unpack(self, flat: Sequence[Any]) -> Returned:
        """Sort a list that has one item for each result of `jaxpr`."""
        sides = jax.tree.unflatten(self._sides, flat[self._count + 1 :])
        return Returned(list(flat[: self._count]), flat[self._count], sides)


def _join(flag: Array, sizes: Sequence[Array]) -> Array:
    if not sizes:
        return flag
    bits = [jax.lax.bitcast_convert_type(x, flag.dtype) for x in sizes]
    return replicated(jax.numpy.concatenate([flag.reshape(1), *bits]))
