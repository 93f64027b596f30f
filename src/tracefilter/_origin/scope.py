"""One run of one graph, whose values are computed when they are asked for."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._jax import jaxprs
from .._values.host import widen
from . import running
from .budget import Budget
from .graph import Constant, Graph, Input, Node, Output, Source
from .loops import Loop

Index = tuple[int, ...]


class Element(NamedTuple):
    """One element of one value."""

    scope: "Scope"
    source: Source
    position: Index

    @property
    def value(self) -> Any:
        return widen(np.asarray(self.scope.value(self.source))[(*self.position, ...)]).item()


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
        self._loops: dict[Node, Loop] = {}
        self._branches: dict[Node, Scope] = {}

    def value(self, wanted: Source) -> Any:
        if isinstance(wanted, Constant):
            return wanted.value
        # By a sweep and not by recursion, since a chain of operations can be very long.
        missing, pending = set[Output](), [wanted]
        while pending:
            source = pending.pop()
            if isinstance(source, Output) and source not in self._values and source not in missing:
                missing.add(source)
                pending += source.node.operands
        for source in sorted(missing, key=lambda source: source.node.order):
            if source not in self._values:
                self.budget.tick()
                self._compute(source)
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
        self, node: Node, iteration: int, key: str | int = "body", seen: frozenset[int] = frozenset()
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

    def _compute(self, output: Output) -> None:
        node, position = output
        if node.is_control_flow and node.name == "cond":
            branch = self.branch(node)
            self._values[output] = branch.value(branch.graph.outputs[position])
        elif node.is_control_flow and position < self.loop(node).carried:
            self._values[output] = self.loop(node).end().carry[position]
        else:
            for position, result in enumerate(self._run(node)):
                self._values.setdefault(Output(node, position), result)

    def _run(self, node: Node) -> list[Any]:
        args = self.operands(node)
        for side, source in enumerate(node.operands if node.name == "mul" else ()):
            if chain := running.mask_chain(source):
                with jaxprs.context_of(node.at.eqn):
                    mask = self.value(chain[0].operands[0])
                    return running.run_masked(node, args, side, chain, mask)
        return running.run(node, args)
