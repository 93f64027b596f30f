"""The numbers that an operation or a library was given, and where the one at fault came from."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax import lax

from ..._libraries.layers import Name
from ..._report.facts import ComputedAt, FromArgument, is_same_line
from ..._trees.leaves import is_inexact
from ..._values.host import widen
from ..._values.text import Number, array_type, subscript
from ..replay import regions
from ..replay.elements import Element, Test, search, whole
from ..replay.graph import Constant, Input, Operation, Output, Source, ancestors
from ..replay.scope import Scope
from ..upstream import trace_back, upstream
from ..words.numbers import format_element, format_largest, format_operation
from ..written import Writing
from .blame import locate

_MOST_GIVEN = 3  # A longer list of what a function was given would not be read.


class Operand(NamedTuple):
    value: Number
    text: str


def read_operands(result: Element) -> list[Operand]:
    """For each operand the element that was used, or else its largest."""
    elements = result.operands()
    if elements:
        return [Operand(element.value, format_element(element)) for element in elements]
    operands = []
    for source in result.operation.operands:
        if source.is_number and is_inexact(source.aval.dtype) and source.size:
            largest = _read_largest(result.scope, source)
            operands.append(Operand(largest, format_largest(source, largest)))
    return operands


def quote_operation(result: Element) -> str:
    """The operation that gave `result`, with its numbers, such as `log(-1.0)`."""
    texts = [operand.text for operand in read_operands(result)]
    return format_operation(result.operation, texts)


def _read_largest(scope: Scope, source: Source) -> Any:
    """It reads a block at a time, since the whole array may not fit on the host."""
    candidates = []
    for block in regions.blocks(whole(source)):
        candidates.append(_pick_largest(widen(scope.read(source, block))))
    return _pick_largest(np.array(candidates)).item()


def _pick_largest(array: np.ndarray) -> Any:
    """The element of the largest magnitude. It is a NaN only if all are."""
    magnitudes = np.nan_to_num(np.abs(array), nan=-1, posinf=np.inf)
    return array.flat[np.argmax(magnitudes)]


def trace_operand(
    operand: Element, offends: Test, op: Operation, names: Sequence[Name]
) -> ComputedAt | FromArgument | None:
    """The other line that computed the operand at fault in `op`, or the argument that holds it."""
    computed_at = None
    is_copy = True
    for element in trace_back(operand, offends):
        if isinstance(element.source, Input):
            if not names[element.source.position].is_argument:
                return computed_at
            path = names[element.source.position].path
            if element.position:
                path += subscript(element.position)
            return FromArgument(path) if is_copy and path else None
        if not isinstance(element.source, Output):
            continue
        line = locate(element.operation)
        computed_at = None if is_same_line(line, locate(op)) else ComputedAt(line)
        if element.copied() or element.operation.primitive is lax.convert_element_type_p:
            continue
        if computed_at:
            break
        # JAX's own sums on an index leave it the same index.
        if element.operation.call != op.call or is_inexact(element.source.aval.dtype):
            is_copy = False
    return computed_at


def list_call_arguments(result: Element) -> tuple[str, ...]:
    """The numbers that a function was called with, if it went wrong with numbers of its own."""
    call = result.operation.call
    operands = result.operands() or []
    given = []
    is_elementwise = True
    for element in upstream(operands, lambda op: op.call == call):
        source = element.source
        if isinstance(source, Output) and source.operation.call == call:
            if not source.operation.axes:
                is_elementwise = False  # Then a few numbers do not tell what it was given.
        elif not isinstance(source, Constant) and is_inexact(source.aval.dtype):
            given.append(format_element(element))
    distinct = tuple(dict.fromkeys(given))
    already_shown = set(map(format_element, operands))
    is_news = not already_shown.issuperset(distinct)
    return distinct if is_elementwise and is_news and len(distinct) <= _MOST_GIVEN else ()


def list_deciding_inputs(writing: Writing, result: Element | None) -> list[str]:
    """The numbers that made a library write a constant, or else the types of its arguments."""
    if writing.deciders or result is None:
        texts = list(dict.fromkeys(map(format_element, writing.deciders)))
    else:
        inputs = _list_call_inputs(writing.operation, result)
        texts = [_quote_type(result.scope, source) for source in inputs]
    return texts[:_MOST_GIVEN]


def _list_call_inputs(writer: Operation, result: Element) -> list[Source]:
    """The arrays from outside the library call of `writer` that `result` depends on."""
    inside = ancestors([result.source], lambda op: op.call == writer.call)
    inputs = []
    for op in sorted(inside, key=lambda op: op.order):
        for source in op.operands:
            is_computed_outside = isinstance(source, Output) and source.operation not in inside
            is_outside = isinstance(source, Input) or is_computed_outside
            if is_outside and source.is_number and source not in inputs:
                inputs.append(source)
    return inputs


def _quote_type(scope: Scope, source: Source) -> str:
    text = array_type(source.aval.dtype.name, source.shape)
    if source.aval.dtype == bool and not any(search(scope, source, whole(source), np.asarray)):
        text += " of all False"
    return text
