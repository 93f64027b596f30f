"""Which results stand in for which arguments, when a call fails after it has returned.

The caller of a `wait=False` step has stored its results as the new state, so after a failure each
must be the old value of the argument whose place it takes. The flow of data cannot tell which that
is: a leapfrog step returns its second level in the place of its first. The structure of the
arguments and of the output can. `tracefilter.jit` carries it to the rewrite in a marker, and for
any other jit `outlining.py` reads it off the first call.
"""

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import equinox
import jax
from jax.core import Tracer
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.tree_util import PyTreeDef

from ..._compat import equations, jaxprs, splicing
from ..._compat.types import AnyJaxpr, Aval
from ..._trees.leaves import Leaf, PyTree
from .doubts import casts_doubt
from .pairing import Pairs, find_links, kind_of, pair_nearest

_marker_p = Primitive("tracefilter_not_waiting")
_marker_p.multiple_results = True
_marker_p.def_impl(lambda *args, outline: [])
_marker_p.def_abstract_eval(lambda *avals, outline: [])
mlir.register_lowering(_marker_p, lambda ctx, *args, outline: [])


class Part(NamedTuple):
    """An argument or a part of the output, with the position of each leaf among the flat ones."""

    treedef: PyTreeDef
    leaves: tuple[int | None, ...]  # `None` for one that is static

    @property
    def positions(self) -> list[int]:
        return [position for position in self.leaves if position is not None]

    def children(self) -> Iterator["Part"]:
        start = 0
        for child in self.treedef.children():
            yield Part(child, self.leaves[start : start + child.num_leaves])
            start += child.num_leaves


@dataclass(frozen=True, eq=False, repr=False)
class Outline:
    """The structure of a function's arguments, in the order of its signature, and of its output."""

    arguments: tuple[Part, ...]
    output: Part
    keeps_leaves: bool  # whether the output's constructors store what they are given
    in_place: Pairs = field(default_factory=Pairs)  # the results that the jit writes to arguments
    is_marked: bool = False  # whether `tracefilter.jit` asked not to wait, and not the checks

    def __repr__(self) -> str:
        return "outline"


def call_outlined(
    run: Callable[[], PyTree],
    fn: Callable[..., object],
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    filtered: bool,
) -> PyTree:
    """`run()`, which calls `fn` while it is traced, and then the marker that `take_outline` finds.

    If the jit is `filtered`, only the arrays of the output are results.
    """
    operands: list[Leaf] = []
    # These are read first, because `fn` may change its arguments in place.
    arguments = [_number(x, _is_tracer, operands) for x in list_in_order(fn, args, kwargs)]
    output = run()
    part = _number(output, equinox.is_array if filtered else lambda leaf: True, [])
    traced = tuple(argument for argument in arguments if argument.positions)
    _marker_p.bind(*operands, outline=Outline(traced, part, keeps_leaves(output)))
    return output


def _is_tracer(leaf: Leaf) -> bool:
    return isinstance(leaf, Tracer)


def list_in_order(fn: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> list[object]:
    try:
        bound = inspect.signature(fn).bind(*args, **kwargs)
    except (TypeError, ValueError):  # It has no signature, or the call will say what is wrong.
        return [*args, *kwargs.values()]
    return [*bound.args, *bound.kwargs.values()]


def _number(tree: PyTree, wanted: Callable[[Leaf], bool], found: list[Leaf]) -> Part:
    """Add the wanted leaves of `tree` to `found`, and say where they went."""

    def add(leaf: Leaf) -> int | None:
        if not wanted(leaf):
            return None
        found.append(leaf)
        return len(found) - 1

    return make_part(tree, add)


def make_part(tree: PyTree, find: Callable[[Leaf], int | None]) -> Part:
    try:
        leaves, treedef = jax.tree.flatten(tree)
    except (TypeError, ValueError):  # A static argument need be no pytree.
        leaves, treedef = jax.tree.flatten(None)
    return Part(treedef, tuple(map(find, leaves)))


def keeps_leaves(output: PyTree) -> bool:
    leaves, treedef = jax.tree.flatten(output)
    rebuilt = jax.tree.leaves(jax.tree.unflatten(treedef, leaves))
    return list(map(id, rebuilt)) == list(map(id, leaves))


def take_outline(jaxpr: AnyJaxpr) -> tuple[Outline | None, AnyJaxpr]:
    """The outline of a function that was asked not to wait, and its jaxpr without the marker."""
    plain, _ = jaxprs.opened(jaxpr)
    markers = [eqn for eqn in plain.eqns if eqn.primitive is _marker_p]
    if not markers:
        return None, jaxpr
    marker = markers[-1]
    [outline] = equations.parameters(marker, Outline)
    # So far the arguments count the operands of the marker. They must count the program's inputs.
    inputs = {variable: position for position, variable in enumerate(plain.invars)}
    arguments = []
    for treedef, leaves in outline.arguments:
        positions = [None if n is None else inputs.get(marker.invars[n]) for n in leaves]
        arguments.append(Part(treedef, tuple(positions)))
    unmarked = splicing.spliced(
        jaxpr, lambda spot: [] if spot.eqn is marker else [spot.eqn], enters=lambda spot: False
    )
    return Outline(tuple(arguments), outline.output, outline.keeps_leaves, is_marked=True), unmarked


@dataclass
class _Group:
    """The arguments and the parts of the output that have one structure and the same types."""

    form: object
    arguments: list[Part]
    results: list[Part]


def find_stand_ins(jaxpr: AnyJaxpr, outline: Outline, donated: Collection[int]) -> Pairs | None:
    """The input that each result stands in for, or `None` if that is not certain."""
    if not outline.keeps_leaves:  # A constructor would change the old state.
        return None
    links = find_links(jaxpr, len(jaxpr.out_avals), range(len(jaxpr.in_avals)))
    flow, pairs = pair_nearest(links), Pairs(outline.in_place)
    linked = {(link.result, link.input) for link in links}
    for group in _group(jaxpr, outline):
        found = _pair_in_order(jaxpr, group, donated, linked)
        if found is None:
            return None
        if len(group.arguments) > 1 and not _agrees(jaxpr, found, flow):
            return None
        pairs |= found
    # State that comes back in another structure than it went in has no stand-in.
    replaced = set(pairs.values())
    if any(j not in pairs and i not in replaced for j, i in linked):
        return None
    return None if casts_doubt(jaxpr, pairs, {*donated, *outline.in_place.values()}) else pairs


def _group(jaxpr: AnyJaxpr, outline: Outline) -> list[_Group]:
    """A group for each kind of argument that the output holds too."""
    groups: list[_Group] = []

    def group_of(form: object) -> _Group | None:
        return next((group for group in groups if group.form == form), None)

    for argument in outline.arguments:
        form = _form(argument, jaxpr.in_avals)
        if group := group_of(form):
            group.arguments.append(argument)
        else:
            groups.append(_Group(form, [argument], []))

    def search(part: Part) -> None:
        """From the top down, so that Adam's moments are not taken for the parameters."""
        if group := group_of(_form(part, jaxpr.out_avals)):
            group.results.append(part)
        else:
            for child in part.children():
                search(child)

    search(outline.output)
    return [group for group in groups if group.results]


def _form(part: Part, avals: Sequence[Aval]) -> object:
    return part.treedef, [None if i is None else kind_of(avals[i]) for i in part.leaves]


def _pair_in_order(
    jaxpr: AnyJaxpr, group: _Group, donated: Collection[int], linked: set[tuple[int, int]]
) -> Pairs | None:
    """The first argument with the first result, and so on, if they are equally many."""

    def may_be_state(argument: Part) -> bool:
        """A scalar that is not donated, such as a learning rate, needs a result made from it."""
        [i, *others] = argument.positions
        if others or i in donated or jaxpr.in_avals[i].shape:
            return True
        return any((result.positions[0], i) in linked for result in group.results)

    state = list(filter(may_be_state, group.arguments))
    if not state:
        return {}
    if len(state) != len(group.results):
        return None
    pairs = Pairs()
    for argument, result in zip(state, group.results, strict=True):
        pairs.update(zip(result.positions, argument.positions, strict=True))
    return pairs


def _agrees(jaxpr: AnyJaxpr, pairs: Pairs, flow: Pairs) -> bool:
    """Whether the data flows as the order says. An input that is passed on may have moved up."""
    plain, _ = jaxprs.opened(jaxpr)
    for j, i in pairs.items():
        if flow.get(j) != i or plain.outvars[j] is plain.invars[i]:
            return False
    return True
