"""What is known about a check while it is traced. One that cannot fail is left out."""

import contextlib
import contextvars
from collections.abc import Iterator

import jax
import numpy as np
from jax import Array
from jax.core import Tracer

from .._compat.calls.dispatch import outside_any_trace
from .._trees.leaves import is_inexact
from .._values.host import widen
from .._values.shown import is_small
from .check import Needs, Operands

_keeping = contextvars.ContextVar("keeping", default=False)


@contextlib.contextmanager
def keeping_every_check() -> Iterator[None]:
    """For `collect`, whose outcome must have one structure whether or not values are known."""
    token = _keeping.set(True)
    try:
        yield
    finally:
        _keeping.reset(token)


def in_numpy(x: Array) -> Array:
    """`x` as a NumPy array if it is small and known, so that what is made of it stays known."""
    concrete = isinstance(x, Array) and not isinstance(x, Tracer) and x.is_fully_addressable
    wanted = concrete and is_small(x) and not outside_any_trace()
    known: Array = jax.device_get(x) if wanted else x
    return known


def cannot_fail(operands: Operands, needs: Needs) -> bool:
    if _keeping.get():
        return False
    masks = [mask for mask in operands.masks if mask is not None]
    if needs.nonfinite:
        passes = all(_is_finite(x) for x in operands.leaves if is_inexact(x.dtype))
    else:
        passes = bool(masks) and all(map(_is_false, masks))
    return passes or _is_false(operands.active)


def _is_false(x: Array) -> bool:
    return x.size == 0 or (not isinstance(x, Array) and not x.any())


def _is_finite(x: Array) -> bool:
    if x.size == 0:
        return True
    x = in_numpy(x)
    return not isinstance(x, Array) and bool(np.isfinite(widen(np.asarray(x))).all())
