"""Looking inside nested jaxprs."""

import weakref
from typing import Any

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from .._frames.stack import Call, Stack
from .._jax.jaxprs import AnyJaxpr, opened, recorded_frames

_names: weakref.WeakKeyDictionary[Any, frozenset[str]] = weakref.WeakKeyDictionary()


def bodies(eqn: JaxprEqn) -> list[AnyJaxpr]:
    """The jaxprs in the parameters of `eqn`."""
    return [
        item
        for value in eqn.params.values()
        for item in (value if isinstance(value, tuple) else (value,))
        if isinstance(item, Jaxpr | ClosedJaxpr)
    ]


def primitives_in(jaxpr: AnyJaxpr) -> frozenset[str]:
    """The names of the primitives in `jaxpr`, at any depth."""
    plain, _ = opened(jaxpr)
    if plain not in _names:
        _names[plain] = frozenset[str]().union(*map(primitives_of, plain.eqns))
    return _names[plain]


def primitives_of(eqn: JaxprEqn) -> frozenset[str]:
    """The name of the primitive of `eqn`, and of those in its bodies."""
    return frozenset([eqn.primitive.name]).union(*map(primitives_in, bodies(eqn)))


def stack_of(eqn: JaxprEqn) -> Stack:
    """The stack on which `eqn` was traced."""
    return tuple(map(Call._make, recorded_frames(eqn)))
