"""Following a non-finite element back to where it began."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from .._compat.primitives import FOREIGN
from .._interpret.walk import primitives_of
from .._report.notes import NoOrigin
from . import written
from .culprits import CHOOSING, culprits
from .replay.arithmetic import can_overflow
from .replay.budget import Unexplained
from .replay.elements import Element
from .replay.graph import Constant, Operation, Output
from .upstream import upstream


class Route(NamedTuple):
    """`results` are the operations' results that held the value, from first to last."""

    results: list[Element]
    entry: Element | None  # the argument or constant that brought it in, if it was not computed
    writing: written.Writing | None = None  # if that constant is a library's
    infinity: Operation | None = None  # the first to use a written one that was made into a NaN
    last: Element | None = None  # the bad result that the search began with, even that of a loop

    @property
    def doubt(self) -> int:
        """0 if it is surely to blame, 1 for a library's infinity, and 2 for one such as a mask."""
        if not (self.entry and isinstance(self.entry.source, Constant)):
            return 0
        if np.isnan(self.entry.value):
            return 0
        return 1 if self.writing and (self.writing.deciders or self.writing.compares) else 2


def follow(starts: Iterable[Element]) -> Route | None:
    """The least doubtful route to any of `starts`, so that no written infinity hides another."""
    best: Route | None = None
    for route in _routes(iter(starts)):
        if not route.doubt:
            return route
        best = route if best is None or _rank(route) < _rank(best) else best
    if best and best.doubt == 2 and (made := [x for x in best.results if np.isnan(x.value)]):
        assert best.entry and isinstance(best.entry.source, Constant)
        return Route(made, None, infinity=best.entry.source.taker, last=best.last)
    return best


def _rank(route: Route) -> tuple[bool, int]:
    return not any(np.isnan(x.value) for x in route.results[-1:]), route.doubt


def _routes(starts: Iterator[Element]) -> Iterator[Route]:
    """Depth first. `path` holds the results on the way, the last first."""
    path: list[Element] = []
    forks: list[tuple[int, Iterator[Element | Route]]] = [(0, starts)]
    seen = set[object]()
    while forks:
        depth, candidates = forks[-1]
        if (found := next(candidates, None)) is None:
            forks.pop()
        elif isinstance(found, Route):
            yield found
        elif found.key not in seen:
            seen.add(found.key)
            found.scope.replay.budget.tick()
            path[depth:] = [found] if isinstance(found.source, Output) else []
            forks.append((len(path), _behind(found, path)))


def _behind(element: Element, path: list[Element]) -> Iterator[Element | Route]:
    """The elements to go on to, or the route that ends here."""
    source = element.source
    if not (isinstance(source, Output) and source.operation.bodies) and np.isfinite(element.value):
        raise Unexplained(NoOrigin.NOT_REPRODUCED)
    if same := element.across():
        yield same
        return
    found = culprits(element) if isinstance(source, Output) else iter(())
    if first := next(found, None):
        yield from itertools.chain([first], found)
        return
    results = [x for x in reversed(path) if not x.operation.bodies]
    if isinstance(source, Output):
        _require_that_it_follows(element)
        # Inside one library call a bad value may turn finite and then bad again.
        met = upstream(element.operands() or [], lambda op: op.call == source.operation.call)
        yield from (x for x in met if not np.isfinite(x.value))
        yield Route(results, None, last=path[0])
        return
    writing = written.by_a_library(source, path[::-1]) if isinstance(source, Constant) else None
    bad = [x for x in (writing.deciders if writing else ()) if not np.isfinite(x.value)]
    yield from bad
    yield Route(results, element, writing, last=path[0] if path else None)


def _require_that_it_follows(result: Element) -> None:
    """The operands were computed anew, and a rounding may have changed them."""
    if not _follows(result):
        raise Unexplained(NoOrigin.NOT_REPRODUCED)


def _follows(result: Element) -> bool:
    """Whether its operation gives a non-finite value for the operands that the replay shows."""
    if operands := result.operands():
        return not math.isfinite(np.abs(result.computed_from(x.value for x in operands)))
    if (can := can_overflow(result)) is not None:
        return can
    op, scope = result.operation, result.scope
    if op.primitive in CHOOSING:
        return False  # It gives one of its operands, and those are finite.
    if not primitives_of(op.at.eqn).isdisjoint(FOREIGN):
        return True  # It is foreign code, and no cause is stated for that.
    assert isinstance(result.source, Output)
    again = scope.apply(op, scope.values(op.operands))[result.source.position]
    return not np.isfinite(scope.fetch_element(again, result.position))
