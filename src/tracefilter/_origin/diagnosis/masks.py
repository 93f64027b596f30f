"""The `where` that hides a bad value going forward, while its gradient leaks.

It sends back a zero for what it left out, and zero times a bad slope is NaN.
"""

import re
from collections import deque
from collections.abc import Iterator

import numpy as np
from jax import lax

from ..._compat import geometry
from ..._compat.primitives import named
from ..._trees.leaves import is_inexact
from ..replay.elements import Element, search
from ..replay.graph import Constant, Operation, Output
from ..words.source import name_function
from .zeros import is_zero

_MASKING = re.compile("where|select|piecewise|nan|tri[lu]$")
_PRODUCTS = named("mul div")
_SCALING = _PRODUCTS | named("conj convert_element_type neg")
_MOST_VISITED = 400  # elements


def find_mask(results: list[Element]) -> Operation | None:
    """The mask whose zero made a NaN in one of these results."""
    for result in results:
        op = result.operation
        if op.primitive in _PRODUCTS and op.phase == "backward" and np.isnan(result.value):
            mask = _trace_to_mask(result)
            if mask:
                return mask
    return None


def _trace_to_mask(product: Element) -> Operation | None:
    """Every zero is followed, since a slope on the way may be zero as well as the cotangent."""
    pending, seen = deque([product]), set[object]()
    while pending and len(seen) < _MOST_VISITED:
        element = _cross_bodies(pending.popleft())
        is_cotangent = isinstance(element.source, Output) and element.operation.phase == "backward"
        if element.key in seen or not is_cotangent:
            continue
        seen.add(element.key)
        op, original = element.operation, element.copied()
        if op.primitive is lax.select_n_p and element.value == 0 and _is_constant(original):
            # Functions such as `relu` and `logpdf` select too, but are not meant as masks.
            if _MASKING.search(name_function(op) or "where"):
                return op
            pending += _find_zero_operands(element)  # The user's mask may lie beyond.
        elif original:
            pending.append(original)
        elif element.value == 0:
            pending += _find_zero_operands(element)
        elif op.primitive in _SCALING:  # An earlier slope may have made a NaN of the zero already.
            pending += [x for x in element.operands() or () if x.value == 0 or np.isnan(x.value)]
    return None


def _cross_bodies(element: Element) -> Element:
    """The same element where it is made, which may be inside or outside a loop or a branch."""
    for _ in range(_MOST_VISITED):
        same = element.across()
        if same is None:
            break
        element = same
    return element


def _is_constant(element: Element | None) -> bool:
    """Whether it is written in the program, and has only been broadcast since."""
    while element:
        element = _cross_bodies(element)
        if not isinstance(element.source, Output):
            return isinstance(element.source, Constant)
        element = element.copied() if element.operation.primitive in geometry.VIEWS else None
    return False


def _find_zero_operands(result: Element) -> Iterator[Element]:
    """One element for each float operand whose part in `result` is all zeros."""
    for source, region in result.parts() or ():
        if source.is_number and is_inexact(source.aval.dtype):
            zero = next(search(result.scope, source, region, is_zero), None)
            if zero:
                yield zero
