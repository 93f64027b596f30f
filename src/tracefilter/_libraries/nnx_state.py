"""The modules of Flax NNX, which are meant to be changed in place."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._trees.arguments import leaves_by_name
from .._trees.kinds import is_a
from .._trees.leaves import PyTree, is_array
from .._trees.skeleton import take_out

Function = Callable[..., PyTree]


class PureCall(NamedTuple):
    """`finish(fn(*args))` does what the original call did, and `fn` changes nothing in place."""

    fn: Function
    args: tuple[PyTree, ...]
    finish: Callable[[PyTree], PyTree]


def make_pure(fn: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> PureCall:
    """A module may be changed only by the trace that made it, so the new function copies each."""
    if inspect.ismethod(fn) and _is_a_graph(fn.__self__):
        args, fn = (fn.__self__, *args), fn.__func__
    nnx: Any = sys.modules.get("flax.nnx")
    leaves, structure = jax.tree.flatten((fn, args, kwargs), _is_a_graph)
    positions = [position for position, leaf in enumerate(leaves) if _is_a_graph(leaf)]
    modules = [leaves[position] for position in positions]
    plain = [None if _is_a_graph(leaf) else leaf for leaf in leaves]
    graph, state = nnx.split(modules) if modules else (None, None)

    def pure(plain: list[object], state: PyTree) -> PyTree:
        copies = nnx.merge(graph, state, copy=True) if modules else []
        filled = list(plain)
        for position, copy in zip(positions, copies, strict=True):
            filled[position] = copy
        fn, args, kwargs = jax.tree.unflatten(structure, filled)
        return fn(*args, **kwargs), nnx.state(copies) if modules else None

    def finish(result: PyTree) -> PyTree:
        output, state = result
        if modules:
            nnx.update(modules, state)
        return output

    return PureCall(pure, (plain, state), finish)


def call_in_a_new_trace(
    trace: Callable[[Callable[[], PyTree]], tuple[PyTree, Any]],
    fn: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> tuple[PyTree, Any]:
    """Call `fn` through `trace`, and keep its changes to the variables among its arguments.

    `trace` gets the call as a function of nothing, and returns its output and its outcome. If that
    has `failed`, each variable keeps its old value. One that `fn` only reads is not touched.
    """
    nnx: Any = sys.modules.get("flax.nnx")
    if inspect.ismethod(fn) and _is_a_graph(fn.__self__):
        args, fn = (fn.__self__, *args), fn.__func__
    modules: list[Any] = []
    with contextlib.suppress(TypeError, ValueError):  # An argument need be no pytree.
        skeleton, modules = take_out((fn, args, kwargs), _is_a_graph, is_leaf=_is_a_graph)
    variables = _find_variables(modules) if modules else {}
    if not variables:
        return trace(lambda: fn(*args, **kwargs))
    graph, state = nnx.split(modules, graph=True)

    def with_copies() -> PyTree:
        copies = nnx.merge(graph, state, copy=True)
        before = {path: x.get_raw_value() for path, x in _find_variables(copies).items()}
        layout = _describe_layout(copies)
        fn, args, kwargs = skeleton.fill(copies)
        output = fn(*args, **kwargs)
        if _describe_layout(copies) != layout:
            raise TypeError(
                "collect keeps changes to the values of a module's variables, but this function "
                "changes its attributes or adds a variable. Do that outside of collect."
            )
        after = [(path, x.get_raw_value()) for path, x in _find_variables(copies).items()]
        # A module that is returned is the caller's own, and not its copy.
        originals = {id(copy): _Original(x) for copy, x in zip(copies, modules, strict=True)}
        output = jax.tree.map(lambda x: originals.get(id(x), x), output, is_leaf=_is_a_graph)
        return output, {path: x for path, x in after if x is not before[path]}

    (output, changed), outcome = trace(with_copies)
    output = jax.tree.map(
        lambda x: x.module if isinstance(x, _Original) else x, output, is_leaf=_is_a_graph
    )
    choose = functools.partial(jnp.where, outcome.failed)
    for path, variable in variables.items():
        if path in changed:
            old, new = variable.get_raw_value(), changed[path]
            variable.set_raw_value(jax.tree.map(choose, old, new))
    return output, outcome


@dataclass(frozen=True)
class _Original:
    """Carries a module out of a trace as a leaf."""

    module: object


def _describe_layout(modules: list[object]) -> object:
    """Return something that changes when anything but the value of a variable does."""
    nnx: Any = sys.modules["flax.nnx"]
    graph, state = nnx.split(modules, graph=True)
    bare_arrays = [id(x) for _, x in nnx.iter_graph(modules, graph=True) if is_array(x)]
    return graph, jax.tree.structure(state), bare_arrays


def _find_variables(modules: list[object]) -> dict[str, Any]:
    """Return the variables by their paths, less those of hijax, which any trace may change."""
    members = sys.modules["flax.nnx"].iter_graph(modules, graph=True)
    return {repr(path): x for path, x in members if is_a(x, "flax.nnx.Variable")}


def is_hijax_array(leaf: Any) -> bool:
    """Whether `leaf` is a hijax variable with an array in it. No other variable is a leaf."""
    variable = getattr(sys.modules.get("flax.nnx"), "Variable", ())
    return isinstance(leaf, variable) and is_array(leaf.get_value())


def mutable_tracers(
    fn: object, args: Sequence[object], kwargs: Mapping[str, object]
) -> dict[str, object]:
    """The traced leaves of the modules and variables of a call, by their paths."""
    found: dict[str, object] = {}
    for name, path, held in leaves_by_name(fn, args, kwargs, is_leaf=_is_mutable):
        if not _is_mutable(held):
            continue
        for inner, leaf in jax.tree.leaves_with_path(held):
            if isinstance(leaf, jax.core.Tracer):
                found[name + jax.tree_util.keystr((*path, *inner))] = leaf
    return found


def _is_mutable(x: object) -> bool:
    return is_a(x, "flax.nnx.Module", "flax.nnx.Variable")


def _is_a_graph(x: object) -> bool:
    """Whether `nnx.split` takes it apart. Optimisers and `Rngs` are no modules, but count."""
    return is_a(x, "flax.nnx.Pytree", "flax.nnx.Variable")
