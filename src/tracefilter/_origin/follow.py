"""The walk from a non-finite element back to where it began."""

from typing import Any, NamedTuple

import numpy as np

from .._checks.check import Site
from .budget import NotReproduced, Unexplained
from .culprits import culprits
from .graph import Constant, Input, Node, Output
from .scope import Element, Scope


class Walk(NamedTuple):
    """`results` are the operations' results that held the value, from first to last."""

    results: list[Element]
    entry: Element | None  # the argument or constant that brought it in, if it was not computed

    @property
    def is_deliberate(self) -> bool:
        """Whether it is an infinity that somebody wrote, such as a mask."""
        entry = self.entry
        return (
            entry is not None and isinstance(entry.source, Constant) and not np.isnan(entry.value)
        )


def node_of(result: Element) -> Node:
    assert isinstance(result.source, Output)
    return result.source.node


def find_check(scope: Scope, site: Site, steps: tuple[int, ...]) -> tuple[Scope, Node]:
    """The node of a check, in the run of its body in which it failed."""
    remaining = iter(steps)
    for depth, (number, key) in enumerate(site.path):
        if key == "call":
            continue
        place = (site.path[:depth], number)
        node = next(n for n in scope.graph.nodes if (n.at.path, n.at.number) == place)
        if node.name == "shard_map":
            raise Unexplained(
                "the check is inside a shard_map or pmap, which the replay cannot enter. "
                "Call tracefilter.explain on the mapped function with that shard's inputs"
            )
        if node.name == "cond":
            scope = scope.branch(node)
            if scope.graph is not node.bodies[key]:
                raise NotReproduced
        elif key != "check":
            scope = scope.step(node, scope.loop(node).iteration_of(next(remaining)), key)
    return scope, node


def follow(start: Element) -> Walk:
    """A written infinity is blamed only if nothing else reaches `start`."""
    results: list[Element] = []
    forks, seen = [(0, start)], set[Any]()
    fallback = None
    while forks:
        depth, element = forks.pop()
        del results[depth:]
        scope, source, index = element
        if (key := (scope.graph, scope.steps, source, index)) in seen:
            continue
        seen.add(key)
        scope.budget.tick()
        if isinstance(source, Output) and source.node.is_control_flow:
            forks.append((depth, scope.inside(source, index)))
        elif np.isfinite(element.value):
            raise NotReproduced
        elif isinstance(source, Input) and scope.feeder is not None:
            forks.append((depth, scope.feeder(source.position, index)))
        elif isinstance(source, Output):
            results.append(element)
            if not (found := culprits(element)):
                return Walk(results[::-1], None)
            forks += [(depth + 1, culprit) for culprit in reversed(found)]
        elif (walk := Walk(results[::-1], element)).is_deliberate:
            fallback = fallback or walk
        else:
            return walk
    assert fallback is not None
    # An operation that turned written infinities into a NaN is itself the origin.
    made_nan = [result for result in fallback.results if np.isnan(result.value)]
    return Walk(made_nan, None) if made_nan else fallback
