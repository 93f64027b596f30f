"""Which result of a program is the new value of which input.

Results and inputs go by their positions. The input that a result comes from is its source.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

import jax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from ..._compat import equations, jaxprs
from ..._compat.types import AnyJaxpr, Aval
from ..._trees.leaves import is_inexact
from ..._values.shown import SMALL

Pairs = dict[int, int]  # from the position of a result to that of its input

_NEARBY = 100  # variables to look at for one result
_BEFORE_THE_CHECK = 1000  # the distance across an equation that a check needs


class Link(NamedTuple):
    """A result that comes from an input of its type."""

    distance: int
    result: int
    input: int


def find_links(
    jaxpr: AnyJaxpr, count: int, offered: Iterable[int], early: Collection[int] = ()
) -> list[Link]:
    """For the first `count` results, nearest first. `early` are the equations that checks need."""
    inputs, results = jaxpr.in_avals, jaxpr.out_avals
    offered_inputs = set(offered)
    distances = _Distances()
    links = []
    for result in range(count):
        for source, distance in distances.measure(jaxpr, result, early).items():
            if source in offered_inputs and kind_of(inputs[source]) == kind_of(results[result]):
                links.append(Link(distance, result, source))
    return sorted(links)


def pair_nearest(links: Iterable[Link]) -> Pairs:
    """Pair each result with the nearest input that no other has taken."""
    pairs: Pairs = {}
    taken = set[int]()
    for link in links:
        if link.result not in pairs and link.input not in taken:
            pairs[link.result] = link.input
            taken.add(link.input)
    return pairs


def pair_up(jaxpr: AnyJaxpr, count: int, donated: Collection[int], early: Collection[int]) -> Pairs:
    """Give as many donated inputs as possible a result to leave a failed call in.

    A loop's carry ties the shardings of a pair together, so JAX's pairing by order would not do.
    """
    inputs, results = jaxpr.in_avals, jaxpr.out_avals
    pairs = pair_nearest(find_links(jaxpr, count, donated, early))
    free_results = defaultdict[object, list[int]](list)  # by kind
    for result in range(count):
        if result not in pairs:
            free_results[kind_of(results[result])].append(result)
    for source in _find_unpaired(donated, pairs):
        has_no_shards = jax.device_count() == 1 or not is_bulky(inputs[source])
        candidates = free_results[kind_of(inputs[source])]
        if has_no_shards and candidates:  # An unrelated result can carry it out.
            pairs[candidates.pop(0)] = source
    return pairs


def find_spared(
    jaxpr: AnyJaxpr, count: int, donated: Collection[int], pairs: Pairs
) -> tuple[list[int], list[Aval]]:
    """Find the donated inputs that could not come back, and those of them whose memory was of use.

    XLA gives the memory of an input to any result of its size, whatever our pairs are. An input
    that fits none is left to JAX, which warns of it and keeps it alive.
    """
    inputs, results = jaxpr.in_avals, jaxpr.out_avals
    refs = [aval for aval in inputs if not isinstance(aval, ShapedArray)]  # They become results.
    result_sizes = {_count_elements(aval) for aval in [*results, *refs]}
    spared = []
    for source in _find_unpaired(donated, pairs):
        # On several devices XLA goes by the sizes of shards, which are not known yet.
        if jax.device_count() > 1 or _count_elements(inputs[source]) in result_sizes:
            spared.append(source)

    donated_inputs = set(donated)
    wanted_bytes = set()  # of each result that gets no memory from its pair
    for result in range(count):
        if pairs.get(result) not in donated_inputs:
            wanted_bytes.add(_count_bytes(results[result]))
    of_use = [inputs[source] for source in spared if _count_bytes(inputs[source]) in wanted_bytes]
    return spared, of_use


def _find_unpaired(donated: Collection[int], pairs: Pairs) -> list[int]:
    return sorted(set(donated) - set(pairs.values()))


class _Index(NamedTuple):
    """Where the variables of one jaxpr come from."""

    makers: dict[Var, int]  # the number of an equation
    inputs: dict[Var, int]  # the position of an input


class _Distances:
    """Follows results back to inputs. It indexes each jaxpr once, for all of its results."""

    def __init__(self) -> None:
        self._indexes: dict[AnyJaxpr, _Index] = {}

    def measure(self, jaxpr: AnyJaxpr, result: int, early: Collection[int] = ()) -> dict[int, int]:
        """Find the inputs that reach a result through arrays of its size, and in how many steps."""
        plain, _ = jaxprs.opened(jaxpr)
        index = self._index(plain)
        start = plain.outvars[result]
        size = _count_elements(start.aval)
        allows_any_size = not is_inexact(start.aval.dtype)  # A key is split, and then sliced.

        distances: dict[Var, int] = {}
        pending = [(0, start)]
        while pending and len(distances) < _NEARBY:
            distance, atom = _pop_nearest(pending)
            if not isinstance(atom, Var) or atom in distances:
                continue
            distances[atom] = distance
            number = index.makers.get(atom)
            if number is None:
                continue
            distance += _BEFORE_THE_CHECK if number in early else 1
            eqn = plain.eqns[number]
            for position, inside in self._measure_through(eqn, eqn.outvars.index(atom)).items():
                operand = eqn.invars[position]
                if allows_any_size or _count_elements(operand.aval) == size:
                    pending.append((distance + inside, operand))

        to_inputs = {}
        for variable, distance in distances.items():
            if variable in index.inputs:
                to_inputs[index.inputs[variable]] = distance
        return to_inputs

    def _measure_through(self, eqn: JaxprEqn, result: int) -> dict[int, int]:
        """Find the operands that reach a result of `eqn`, and in how many steps inside it."""
        equation = equations.read(eqn)
        operands = list(range(len(eqn.invars)))
        if isinstance(equation, equations.Loop):
            carry = equation.carry(operands)
            if result < len(carry):
                return {carry[result]: 0}
            # The scanned arrays of a scan may be the layers of the state.
            return dict.fromkeys(equation.scanned(operands), 0)
        if isinstance(equation, equations.Call):
            operands = equation.inputs(operands)
        elif isinstance(equation, equations.Cond):
            operands = operands[1:]  # The first picks the branch.
        elif not equation.bodies:
            return dict.fromkeys(operands, 0)

        reached: list[tuple[int, int]] = []
        for body in equation.bodies.values():
            reached += self.measure(body, result).items()
        # Where several bodies lead to one operand, the shortest way is written last, and stays.
        return {operands[source]: distance for source, distance in sorted(reached, reverse=True)}

    def _index(self, plain: AnyJaxpr) -> _Index:
        if plain not in self._indexes:
            inputs = {variable: position for position, variable in enumerate(plain.invars)}
            self._indexes[plain] = _Index(jaxprs.find_makers(plain), inputs)
        return self._indexes[plain]


def _pop_nearest(pending: list[tuple[int, Var | Literal]]) -> tuple[int, Var | Literal]:
    """Remove the entry with the least distance. Of several, it takes the oldest."""
    distances = [distance for distance, _ in pending]
    return pending.pop(distances.index(min(distances)))


def kind_of(aval: Aval) -> object:
    """What two arrays must share for one to stand in for the other in a loop."""
    if not isinstance(aval, ShapedArray):
        return object()  # It equals no other.
    return aval.shape, aval.dtype, aval.mat.varying, aval.memory_space


def is_bulky(aval: Aval) -> bool:
    """Whether it is more than a scalar, a counter or a key."""
    return _count_elements(aval) > (1 if is_inexact(aval.dtype) else SMALL)


def total_bytes(avals: Iterable[Aval]) -> int:
    return sum(map(_count_bytes, avals))


def _count_bytes(aval: Aval) -> int:
    return _count_elements(aval) * getattr(aval.dtype, "itemsize", 0)


def _count_elements(aval: Aval) -> int:
    return math.prod(getattr(aval, "shape", ()))
