"""Warns of arrays that a check or a print would miss, because JAX cannot enter their container."""

import contextlib
import functools
import gc
import inspect
import itertools
from collections.abc import ItemsView, Iterator, ValuesView
from types import GeneratorType, ModuleType

import jax
from jax.core import Tracer
from jax.tree_util import keystr

from .._frames.stack import warn_at_users_line
from .._libraries.nnx_state import is_hijax_array
from .._trees.children import children
from .._trees.kinds import is_a
from .._trees.leaves import PyTree, is_array, is_ref
from .._trees.obstacles import obstacle, require_pytree

_TENSOR = "torch.Tensor"
_LAZY = (ValuesView, ItemsView, GeneratorType, map, filter, zip, itertools.chain)


def is_checked(leaf: object) -> bool:
    """Whether a check looks at this leaf."""
    return is_array(leaf) or isinstance(leaf, int | float | complex) or is_mutable_array(leaf)


def is_mutable_array(leaf: object) -> bool:
    """Whether `leaf[...]` reads an array, and `leaf[...] = x` writes it."""
    return is_ref(leaf) or is_hijax_array(leaf)


def warn_of_unchecked(tree: PyTree) -> None:
    """Warn of the arrays that a check of `tree` misses. Raise if it is no pytree at all."""
    require_pytree(tree, "tree")
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, _LAZY):
            warn_at_users_line(
                f"tree{keystr(path)} is not checked, because JAX cannot look inside a "
                f"{type(leaf).__qualname__}. Pass a list."
            )
        elif next(_hidden_arrays(leaf), None) is not None:
            warn_at_users_line(
                f"The arrays in tree{keystr(path)} are not checked, because {_opaque(leaf)}"
            )


def warn_of_unshown(value: PyTree, name: str) -> None:
    """Warn if the text of `value` will hold tracers in place of the elements of its arrays."""
    if why := obstacle(value, name):
        if _shows_a_tracer(value):
            warn_at_users_line(f"The arrays in {name} cannot be shown, because {why}")
        return
    for path, leaf in jax.tree.leaves_with_path(value):
        if _shows_a_tracer(leaf):
            warn_at_users_line(
                f"The arrays in {name}{keystr(path)} cannot be shown, because {_opaque(leaf)}"
            )


def _shows_a_tracer(value: object) -> bool:
    if tracers := [x for x in _hidden_arrays(value) if isinstance(x, Tracer)]:
        with contextlib.suppress(Exception):  # It runs the user's `__str__`.
            text = str(value)
            return any(repr(x) in text for x in tracers)
    return False


def _opaque(leaf: object) -> str:
    return (
        f"JAX cannot look inside its class, {type(leaf).__qualname__}. Register that as a pytree, "
        "for example with jax.tree_util.register_dataclass, or pass the arrays in a dict."
    )


def _hidden_arrays(leaf: object) -> Iterator[object]:
    """Yield the arrays that a leaf holds at any depth, unless the leaf is itself checked."""
    pending, seen = [] if is_checked(leaf) else [leaf], dict[int, object]()
    while pending:
        value = pending.pop()
        if is_array(value) or is_ref(value) or isinstance(value, Tracer) or is_a(value, _TENSOR):
            yield value
        elif id(value) not in seen:
            seen[id(value)] = value  # Holding it keeps its id unique.
            pending += (x for x in _list_contents(value) if type(x) not in (str, int, float))


def _list_contents(value: object) -> list[object]:
    """Return the children of a container, or else what the attributes of an object hold."""
    if type(value) in (dict, list, tuple):  # It may be a vocabulary, whose paths take seconds.
        return gc.get_referents(value)
    if (held := children(value)) is not None:
        return [child.value for child in held]
    is_code = inspect.isroutine(value) or isinstance(value, type | ModuleType | functools.partial)
    if is_code or type(value).__module__.startswith(("jax", "numpy", "builtins")):
        return []
    return gc.get_referents(value)  # Unlike `vars`, this has its slots too.
