"""How a large leaf of a loop's carry came to be so: step after step, or in one jump.

The loop is run again, and the size of the leaf is read at a few steps. So the program itself
records nothing.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..._jax.geometry import Region
from ..._libraries.layers import Name
from ..._report.facts import Fact
from ..._report.reason_facts import Grew, Jumped, LoopGiven
from ..._trees.leaves import is_inexact
from ..._values.host import widen
from ..replay import regions
from ..replay.elements import Element, operand_for, search, whole
from ..replay.graph import Input, Source, ancestors
from ..replay.scope import Scope
from ..words.numbers import format_element, format_size
from ..words.source import name_loop_owner
from . import carries

_RISE = math.log(1000)  # Less than this is no growth.
_KNEE = math.log(10)  # how far below a straight line the sizes must lie, for a calm start
_JUMP = math.log(100)
_CALM = math.log(2)
_SAMPLES = 16
_FEWEST_STEPS = 3
_MOST_GIVEN = 3


class Course(NamedTuple):
    facts: list[Fact]
    grows: bool  # step after step, which it may do after a jump too
    jump: Element | None  # the largest element, as it left the step in which it jumped
    is_backward: bool


class _Sizes:
    """The logarithm of the largest magnitude in the leaf, as it enters each iteration."""

    def __init__(self, element: Element) -> None:
        self._element, self._known = element, dict[int, float]()
        self._block: Region = next(
            block
            for block in regions.blocks(whole(element.source))
            if all(i in axis for i, axis in zip(element.position, block, strict=True))
        )
        # Another row of a batch may have blown up sooner, and is not what the failure came from.
        self._counts = self._read(element.scope.iteration) <= 1000 * abs(element.value)

    def __getitem__(self, iteration: int) -> float:
        if iteration not in self._known:
            sizes = self._read(iteration)
            largest = float(sizes[self._counts & np.isfinite(sizes)].max(initial=0))
            self._known[iteration] = math.log(largest) if largest else -math.inf
        return self._known[iteration]

    def format(self, iteration: int) -> str:
        return format_size(math.exp(self[iteration]))

    def find_largest(self, iteration: int) -> Element:
        scope, source, _ = carries.at_iteration(self._element, iteration)

        def mark(array: np.ndarray) -> object:
            sizes = np.where(self._counts & np.isfinite(array), np.abs(array), 0)
            return sizes == sizes.max()

        return next(search(scope, source, self._block, mark))

    def _read(self, iteration: int) -> np.ndarray:
        scope, source, _ = carries.at_iteration(self._element, iteration)
        scope.replay.budget.tick()
        return np.asarray(np.abs(widen(scope.read(source, self._block))), float)


def trace_course(element: Element, names: Sequence[Name]) -> Course | None:
    """`element` is of the carry as it enters a step. `None` if it neither grew nor jumped."""
    end = element.scope.iteration
    if not end or not is_inexact(element.source.aval.dtype):
        return None
    sizes = _Sizes(element)
    first = 0 if sizes[0] > -math.inf else _find_first_nonzero(sizes, end)
    if sizes[end] - min(sizes[first], sizes[(first + end) // 2]) < _RISE:
        return None
    start = _find_knee(sizes, first, end)
    op, loop = carries.holder_of(element)
    leaf, is_users = carries.name_leaf(element, names), not name_loop_owner(op)
    facts: list[Fact] = []
    jump = None
    if _jumps(sizes, first, start, end):
        step = loop.step_of(start) if is_users else None
        facts.append(Jumped(leaf, step, (sizes.format(start), sizes.format(start + 1))))
        start += 1
        jump = sizes.find_largest(start)
    grows = _grows(sizes, start, end)
    if grows:
        facts.append(
            _describe_growth(sizes, start, end, leaf, loop.step_of(start) if is_users else None)
        )
        assert element.scope.parent
        constants = loop.consts("body", op.operands)
        given = tuple(dict.fromkeys(_list_scalars(element.scope.parent, constants, names)))
        if 0 < len(given) <= _MOST_GIVEN:
            facts.append(LoopGiven(given))
    return Course(facts, grows, jump, op.phase == "backward") if facts else None


def _find_first_nonzero(sizes: _Sizes, end: int) -> int:
    """A leaf that begins as zeros, as a momentum does, has no size to grow from until then."""
    zero, nonzero = 0, 1
    while sizes[nonzero] == -math.inf:
        zero, nonzero = nonzero, min(2 * nonzero, end)
    while nonzero - zero > 1:
        middle = (zero + nonzero) // 2
        zero, nonzero = (middle, nonzero) if sizes[middle] == -math.inf else (zero, middle)
    return nonzero


def _find_knee(sizes: _Sizes, first: int, end: int) -> int:
    """The last iteration before the rise, which lies furthest below a line through both ends."""
    slope = (sizes[end] - sizes[first]) / (end - first)

    def depth(iteration: int) -> float:
        below = sizes[first] + slope * (iteration - first) - sizes[iteration]
        return below if math.isfinite(below) else 0

    low, high = first, end
    while True:
        stride = math.ceil((high - low) / _SAMPLES)
        knee = max([*range(low, high, stride), high], key=depth)
        if stride == 1:
            break
        low, high = max(first, knee - stride), min(end, knee + stride)
    if depth(knee) < _KNEE and not _jumps(sizes, first, knee, end):
        return first
    # A rise that speeds up began while it was still slower than that line.
    while knee > first and sizes[knee] - sizes[knee - 1] > _CALM:
        knee -= 1
    return knee


def _jumps(sizes: _Sizes, first: int, start: int, end: int) -> bool:
    if start == end or sizes[start + 1] - sizes[start] < _JUMP:
        return False
    if start > first:
        return sizes[start] - sizes[start - 1] < _CALM
    return sizes[end] - sizes[start + 1] < _KNEE  # Or else every step is like the first.


def _grows(sizes: _Sizes, start: int, end: int) -> bool:
    """A sum that merely piles up has little of its rise in the second half."""
    rise = sizes[end] - sizes[start]
    if end - start < _FEWEST_STEPS or rise < _RISE:
        return False
    return sizes[end] - sizes[(start + end) // 2] >= rise / 4


def _describe_growth(sizes: _Sizes, start: int, end: int, leaf: str, step: int | None) -> Grew:
    middle = (start + end) // 2
    early = (sizes[middle] - sizes[start]) / (middle - start)
    late = (sizes[end] - sizes[middle]) / (end - middle)
    factor = format_size(math.exp((sizes[end] - sizes[start]) / (end - start)))
    both = sizes.format(start), sizes.format(end)
    return Grew(leaf, step, end - start, factor, late > 2 * early, both)


def _list_scalars(scope: Scope, sources: list[Source], names: Sequence[Name]) -> Iterator[str]:
    """The scalar arguments that go into these values, each with its value."""
    steps = sorted(ancestors(sources, lambda op: bool(op.axes)), key=lambda op: op.order)
    for source in [*sources, *(x for op in steps for x in op.operands)]:
        if not (isinstance(source, Input) and source.is_number and is_inexact(source.aval.dtype)):
            continue
        if scope.parent:
            if carries.number_of(Element(scope, source, ())) is None:
                yield from _list_scalars(scope.parent, [operand_for(scope, source.position)], names)
        elif not source.shape and names[source.position].is_argument:
            yield f"{names[source.position].path} = {format_element(Element(scope, source, ()))}"
