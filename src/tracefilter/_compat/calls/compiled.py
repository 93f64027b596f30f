"""Lets a watch see the calls of a function that was compiled ahead of time.

The user's `Compiled` stays as JAX made it, for its analyses and for after the watch. During one, a
twin runs in its place, which is lowered and compiled in the same way at its first call.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import stages

from .. import private
from ..types import AnyJaxpr, Rule
from . import ahead_of_time
from .modes import find_watch


@dataclass
class _Recipe:
    """How to make a `Lowered` or a `Compiled` again."""

    jaxpr: AnyJaxpr
    make: Callable[[], Any]
    twins: dict[object, Any] = field(default_factory=dict)  # by the options of a watch


_recipes = weakref.WeakKeyDictionary[Any, _Recipe]()


def intercept_compiled(undo: ExitStack) -> None:
    private.replace(undo, "jax.stages:Traced.lower", _wrap_lower)
    private.replace(undo, "jax.stages:Lowered.compile", _wrap_compile)
    private.replace(undo, "jax._src.stages:Compiled.__call__", _wrap_call)


def _wrap_lower(original: Rule) -> Rule:
    @functools.wraps(original)
    def lower(traced: Any, **options: object) -> object:
        __tracebackhide__ = True
        lowered = original(traced, **options)
        make = functools.partial(ahead_of_time.lower_watched, original, traced, **options)
        _recipes[lowered] = _Recipe(traced.jaxpr, make)
        return lowered

    return lower


def _wrap_compile(original: Rule) -> Rule:
    @functools.wraps(original)
    def compile(lowered: Any, *args: object, **options: object) -> object:
        __tracebackhide__ = True
        compiled = original(lowered, *args, **options)
        if recipe := _recipes.get(lowered):
            _recipes[compiled] = _Recipe(
                recipe.jaxpr, lambda: original(recipe.make(), *args, **options)
            )
        return compiled

    return compile


def _wrap_call(original: Rule) -> Rule:
    @functools.wraps(original)
    def call(compiled: stages.Compiled, /, *args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        watch = find_watch()
        if not watch:
            return original(compiled, *args, **kwargs)
        if twin := _find_twin(compiled, watch):
            return original(twin, *args, **kwargs)
        output = original(compiled, *args, **kwargs)
        watch.look_at_compiled(compiled, jax.tree.leaves((args, kwargs)), output)
        return output

    return call


def _find_twin(compiled: stages.Compiled, watch: Any) -> stages.Compiled | None:
    recipe = _recipes.get(compiled)
    if recipe is None:
        return None
    options = watch.read_options(recipe.jaxpr, None)
    watch.note_a_call(options)
    if options not in recipe.twins:
        twin = recipe.make()
        # Where XLA was left to choose, it may have chosen otherwise for the twin.
        pairs = zip(_list_formats(compiled), _list_formats(twin), strict=True)
        is_alike = all(None in (a.sharding, b.sharding) or a == b for a, b in pairs)
        recipe.twins[options] = twin if is_alike else None
    found: stages.Compiled | None = recipe.twins[options]
    return found


def _list_formats(compiled: stages.Compiled) -> list[Any]:
    return jax.tree.leaves((compiled.input_formats, compiled.output_formats))
