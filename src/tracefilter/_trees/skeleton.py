"""A pytree with its arrays taken out, so that it can be kept while they travel."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TypeVar

import jax
from jax import Array
from jax.tree_util import PyTreeDef

from .leaves import Leaf, PyTree, is_array, is_ref
from .obstacles import obstacle

K = TypeVar("K")


class _Hole:
    """Stands where an array was."""


HOLE = _Hole()


@dataclass(frozen=True, eq=False)
class Skeleton:
    treedef: PyTreeDef
    leaves: tuple[Leaf, ...]

    def fill(self, arrays: Iterable[object]) -> PyTree:
        """The tree again, with `arrays` in the holes."""
        source = iter(arrays)
        filled = [next(source) if leaf is HOLE else leaf for leaf in self.leaves]
        return jax.tree.unflatten(self.treedef, filled)


def take_out(
    tree: PyTree, wanted: Callable[[Leaf], bool], is_leaf: Callable[[Leaf], bool] | None = None
) -> tuple[Skeleton, list[Leaf]]:
    """The skeleton of `tree`, and its wanted leaves."""
    leaves, treedef = jax.tree.flatten(tree, is_leaf)
    skeleton = Skeleton(treedef, tuple(HOLE if wanted(leaf) else leaf for leaf in leaves))
    return skeleton, [x for x, kept in zip(leaves, skeleton.leaves, strict=True) if kept is HOLE]


def take_out_traced(values: dict[K, PyTree]) -> tuple[Skeleton, list[Array]]:
    """`take_out` for JAX arrays and Refs, which are read. A value without any stays as it is."""
    held = OrderedDict((k, v if _has_arrays(v) else _Static(v)) for k, v in values.items())
    skeleton, arrays = take_out(held, _is_traced)
    return skeleton, [x[...] if is_ref(x) else x for x in arrays]


def fill_traced(skeleton: Skeleton, arrays: Iterable[object]) -> dict[str, PyTree]:
    """The inverse of `take_out_traced`."""
    return {k: v.value if isinstance(v, _Static) else v for k, v in skeleton.fill(arrays).items()}


@dataclass(frozen=True)
class _Static:
    """Keeps a value from being flattened, which would sort its dicts."""

    value: object


def _is_traced(x: object) -> bool:
    return x is HOLE or is_ref(x) or (isinstance(x, Array) and is_array(x))


def _has_arrays(value: object) -> bool:
    return not obstacle(value) and any(map(_is_traced, jax.tree.leaves(value)))
