"""One run of one graph, whose values are computed when they are asked for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._values.host import widen
from . import running
from .budget import Budget
from .graph import Constant, Graph, Input, Node, Output, Source
from .loops import Loop

Index = tuple[int, ...]

_AT_ONCE = 500  # operations in one compilation, which the deadline cannot interrupt


def element_of(array: Any, index: Index) -> Any:
    """One element, as a Python number."""
    return widen(np.asarray(np.asarray(array)[index])).item()


class Element(NamedTuple):
    """One element of one value."""

    scope: "Scope"
    source: Source
    position: Index

    @property
    def value(self) -> Any:
        return element_of(self.scope.value(self.source), self.position)


class Step(NamedTuple):
    kind: str
    number: int
    length: int | None


class Scope:
    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Any],
        budget: Budget,
        steps: tuple[Step, ...] = (),
        feeder: Callable[[int, Index], Element] | None = None,
    ) -> None:
        self.graph, self.budget, self.steps = graph, budget, steps
        self.feeder = feeder  # where an element of an input came from; `None` for the arguments
        self._values: dict[Source, Any] = {Input(i): x for i, x in enumerate(inputs)}
        self._waiting = dict.fromkeys(filter(running.is_plain, graph.nodes))
        self._loops: dict[Node, Loop] = {}
        self._branches: dict[Node, Scope] = {}

    def value(self, wanted: Source) -> Any:
        if isinstance(wanted, Constant):
            return wanted.value
        while wanted not in self._values:
            self.budget.tick()
            if ready := self._ready():
                self._compute_plain(ready)
            else:
                self._compute(self._first_needed(wanted))
        return self._values[wanted]

    def operands(self, node: Node) -> list[Any]:
        return list(map(self.value, node.operands))

    def inside(self, output: Output, index: Index) -> Element:
        """The element in the body of a loop or branch that became this element of its result."""
        node, position = output
        if node.name == "cond":
            branch = self.branch(node)
            return Element(branch, branch.graph.outputs[position], index)
        loop = self.loop(node)
        if position < loop.carried:
            return self._carried(node, loop.end().iteration, position, index, frozenset())
        step = self.step(node, loop.iteration_of(index[0]))
        return Element(step, step.graph.outputs[position], index[1:])

    def branch(self, node: Node) -> "Scope":
        if node not in self._branches:
            taken, *args = self.operands(node)

            def feeder(position: int, index: Index) -> Element:
                return Element(self, node.operands[position + 1], index)

            body = node.bodies[min(max(int(taken), 0), len(node.bodies) - 1)]
            self._branches[node] = Scope(body, args, self.budget, self.steps, feeder)
        return self._branches[node]

    def loop(self, node: Node) -> Loop:
        if node not in self._loops:
            self._loops[node] = Loop(node, self.operands(node), self.budget)
        return self._loops[node]

    def step(
        self,
        node: Node,
        iteration: int,
        key: str | int = "body",
        seen: frozenset[int] = frozenset(),
    ) -> "Scope":
        """One iteration of a loop. The walk has `seen` these carries come out of later ones."""
        loop = self.loop(node)
        consts = loop.consts_of(key, node.operands)
        number = loop.iteration_of(iteration)

        def feeder(position: int, index: Index) -> Element:
            carry = position - len(consts)
            if carry < 0:
                return Element(self, consts[position], index)
            if carry < loop.carried:
                return self._carried(node, iteration, carry, index, seen)
            return Element(self, node.operands[position], (number, *index))

        steps = (*self.steps, Step(node.name, number, loop.length))
        return Scope(node.bodies[key], loop.inputs(key, iteration), self.budget, steps, feeder)

    def _carried(
        self, node: Node, iteration: int, carry: int, index: Index, seen: frozenset[int]
    ) -> Element:
        """Where an element of the carry that enters `iteration` came from."""
        loop = self.loop(node)
        previous = loop.last_writer(iteration, carry, index, feeds_itself=carry in seen)
        if previous < 0:
            return Element(self, loop.carry_of(node.operands)[carry], index)
        step = self.step(node, previous, seen=seen | {carry})
        return Element(step, step.graph.outputs[carry], index)

    def _has(self, source: Source) -> bool:
        return isinstance(source, Constant) or source in self._values

    def _ready(self) -> tuple[Node, ...]:
        """The next plain nodes that wait for no loop, branch or callback."""
        ready: dict[Node, None] = {}
        for node in self._waiting:
            sources = node.operands
            if all(self._has(x) or (isinstance(x, Output) and x.node in ready) for x in sources):
                ready[node] = None
                if len(ready) == _AT_ONCE:
                    break
        return tuple(ready)

    def _first_needed(self, wanted: Source) -> Output:
        """The earliest missing value that `wanted` depends on."""
        missing, pending = set[Output](), [wanted]
        while pending:
            source = pending.pop()
            if isinstance(source, Output) and not self._has(source) and source not in missing:
                missing.add(source)
                pending += source.node.operands
        return min(missing, key=lambda source: source.node.order)

    def _compute_plain(self, nodes: tuple[Node, ...]) -> None:
        if nodes not in self.graph.compiled:
            self.graph.compiled[nodes] = running.together(nodes)
        sources, compute = self.graph.compiled[nodes]
        for node, results in zip(nodes, compute(*map(self.value, sources)), strict=True):
            del self._waiting[node]
            self._values.update((Output(node, i), x) for i, x in enumerate(results))

    def _compute(self, output: Output) -> None:
        node, position = output
        if node.is_control_flow and node.name == "cond":
            branch = self.branch(node)
            self._values[output] = branch.value(branch.graph.outputs[position])
        elif node.is_control_flow and position < self.loop(node).carried:
            self._values.update(
                (Output(node, i), x) for i, x in enumerate(self.loop(node).end().carry)
            )
        else:
            for position, result in enumerate(running.run(node, self.operands(node))):
                self._values.setdefault(Output(node, position), result)
