"""Which results of a call are known to replace which of its arguments.

The caller of a `wait=False` step stores its results as the new state before a failure is known. So
after a failure each of those must hold the old value of the argument that it replaces, and is
called the successor of that argument. There are two kinds:

- The new value of an NNX variable, which Flax writes back to that variable.
- The one part of the output that has the structure and the types of a donated argument, provided
  that no other argument has them too.

For `step(params, opt_state, batch) -> (params, opt_state, loss)` with the first two donated, both
have successors, and the loss is NaN after a failure. If any other result could be state, the call
must wait. The flow of data is no evidence either way: a leapfrog step returns its second level in
the place of its first, and a loss is computed from the weight of its penalty.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.core import ShapedArray
from jax.tree_util import PyTreeDef, keystr

from .._compat import jaxprs
from .._compat.calls.dispatch import Call
from .._compat.types import AnyJaxpr, Aval
from .._libraries import jits
from .._libraries.layers import Name
from .._trees.leaves import Leaf, PyTree, is_inexact
from .as_written import call_as_written, results_as_written
from .donation.pairing import Pairs, kind_of

Finder = Callable[[Leaf], int | None]


class MustWait(Exception):
    """A call cannot return before its flag is read. The text says why, and what to change."""


class _Part(NamedTuple):
    """An argument or a part of the output, with the position of each leaf among the flat ones."""

    treedef: PyTreeDef
    positions: Sequence[int | None]  # `None` for a leaf that is static

    @classmethod
    def of(cls, tree: PyTree, find: Finder) -> "_Part":
        try:
            leaves, treedef = jax.tree.flatten(tree)
        except (TypeError, ValueError):  # A static argument need be no pytree.
            leaves, treedef = jax.tree.flatten(None)
        return cls(treedef, list(map(find, leaves)))

    @property
    def arrays(self) -> list[int]:
        return [position for position in self.positions if position is not None]

    def form(self, avals: Sequence[Aval]) -> object:
        """Return its structure and its types."""
        return self.treedef, [None if n is None else kind_of(avals[n]) for n in self.positions]

    def search(self, forms: list[object], avals: Sequence[Aval]) -> Iterator["_Part"]:
        """Yield the outermost parts with these forms, so Adam's moments are not the parameters."""
        if self.form(avals) in forms:
            yield self
            return
        start = 0
        for child in self.treedef.children():
            part = _Part(child, self.positions[start : start + child.num_leaves])
            yield from part.search(forms, avals)
            start += child.num_leaves


def find_successors(
    jaxpr: AnyJaxpr, call: Call, donated: Collection[int], names: Sequence[Name]
) -> Pairs:
    """Return the input that each successor replaces, or raise `MustWait`."""
    # Each result is told by its identity. These take no memory, and constructors can read them.
    blanks = [np.broadcast_to(np.float32(1), aval.shape) for aval in jaxpr.out_avals]
    own, written_back = _build_output(call, blanks)
    find_result = _make_finder(blanks)
    variables = _Part.of(written_back, find_result).arrays
    labelled = jax.tree.leaves_with_path(results_as_written(call, blanks))
    paths = {id(leaf): keystr(path) for path, leaf in labelled}
    result_names = [paths.get(id(blank), "") for blank in blanks]
    pairs = _pair_variables(jaxpr, variables, result_names, names)

    # Flax leaves all arguments but modules as they were written, and Equinox packs them.
    written = call if jits.is_nnx(call.fn) else call_as_written(call)
    given = [*written.args, *(written.kwargs[key] for key in sorted(written.kwargs))]
    find_input = _make_finder(call.inputs)
    arguments = [_Part.of(argument, find_input) for argument in given]
    arguments = [argument for argument in arguments if argument.arrays]
    forms = [argument.form(jaxpr.in_avals) for argument in arguments]
    output = _Part.of(own, find_result)
    candidates = list(output.search(forms, jaxpr.out_avals))
    free = set(donated) - set(pairs.values())
    for argument, form in zip(arguments, forms, strict=True):
        # Beside a model, a lone array may be donated only for its memory, as a batch is.
        if argument.treedef.num_nodes == 1 and (variables or jits.is_equinox(call.fn)):
            continue
        successors = [part for part in candidates if part.form(jaxpr.out_avals) == form]
        if free.issuperset(argument.arrays) and len(successors) == forms.count(form) == 1:
            pairs.update(zip(successors[0].arrays, argument.arrays, strict=True))

    others = {n: result_names[n].removeprefix("result") for n in output.arrays if n not in pairs}
    unchanged = _find_only_read(jaxpr, {n: pairs[n] for n in variables}, arguments)
    _require_no_other_state(jaxpr, pairs, unchanged, others, donated, names)
    return pairs


def _build_output(call: Call, blanks: Sequence[Leaf]) -> tuple[PyTree, PyTree]:
    """Return what the user's function would return, and what NNX would write to its arguments."""
    try:
        output = jax.tree.unflatten(call.out_tree, blanks)
        if list(map(id, jax.tree.leaves(output))) == list(map(id, blanks)):
            return jits.split_output(output, call.fn)
    except Exception:  # noqa: BLE001  A constructor of the user's may refuse the blanks.
        pass
    raise MustWait(
        "a constructor in its output changes or refuses its leaves, so it could not return the old "
        "state. Return plain containers, or move that code out of the constructor."
    )


def _pair_variables(
    jaxpr: AnyJaxpr, results: list[int], paths: Sequence[str], names: Sequence[Name]
) -> Pairs:
    """Pair the variables of NNX, each of which has the same path as a result and as an input."""
    inputs = defaultdict[object, list[int]](list)
    for position, name in enumerate(names):
        inputs[_split(name.path), kind_of(jaxpr.in_avals[position])].append(position)
    pairs = Pairs()
    for result in results:
        sources = inputs[_split(paths[result]), kind_of(jaxpr.out_avals[result])]
        if len(sources) != 1:
            raise MustWait(
                f"the old value of a variable that it writes, {paths[result]}, is not known. The "
                "variable must exist before the call, in a module that is an argument of nnx.jit "
                "and not of nnx.jit_partial."
            )
        [pairs[result]] = sources
    return pairs


def _find_only_read(jaxpr: AnyJaxpr, variables: Pairs, arguments: list[_Part]) -> set[int]:
    """Return the variables of the arguments that are not changed in place.

    NNX writes those back too, though their new values may be among the results.
    """
    plain, _ = jaxprs.opened(jaxpr)
    changed = {i for j, i in variables.items() if plain.outvars[j] is not plain.invars[i]}
    only_read = {i for part in arguments if changed.isdisjoint(part.arrays) for i in part.arrays}
    return only_read & set(variables.values())


def _require_no_other_state(
    jaxpr: AnyJaxpr,
    pairs: Pairs,
    unchanged: set[int],
    results: dict[int, str],
    donated: Collection[int],
    names: Sequence[Name],
) -> None:
    """Raise `MustWait` if one of the `results` is like an input that no successor changes."""
    unreplaced = unchanged | set(range(len(jaxpr.in_avals))) - set(pairs.values())
    alike = {_likeness(jaxpr.in_avals[n]): n for n in sorted(unreplaced, reverse=True)}
    for position, path in results.items():
        source = alike.get(_likeness(jaxpr.out_avals[position]))
        if source is None:
            continue
        result, argument = f"its result {path}".strip(), names[source].path
        if source in unchanged:
            raise MustWait(
                f"{result} could be the new value of the variable {argument}. If it is, change the "
                "variable in place. If it is not, close over its module."
            )
        if source in donated:
            raise MustWait(
                f"it is not certain whether {result} is the new value of {argument}. Pass all of "
                "the state as one donated tuple, and return it in the same structure, which no "
                "other argument or result has."
            )
        raise MustWait(
            f"{result} could be the new value of {argument}, which is not donated. If it is, "
            f"donate it. If it is not, close over {argument}, or pass it in one donated tuple with "
            "the state and return it there unchanged."
        )


def _likeness(aval: Aval) -> object:
    """Return what state keeps even if it is reshaped, or cast to another precision."""
    if not isinstance(aval, ShapedArray):  # A Ref is changed in place.
        return None
    return aval.size, float if is_inexact(aval.dtype) else str(aval.dtype)


def _split(path: str) -> tuple[str, ...]:
    """Return the steps of a path. One may be an attribute on one side, and a key on the other."""
    return tuple(re.findall(r"[^.\[\]']+", path))


def _make_finder(flat: Sequence[Leaf]) -> Finder:
    """Return a function that gives the position of a leaf, or each in turn if it has several."""
    positions = defaultdict[int, list[int]](list)
    for position, leaf in enumerate(flat):
        positions[id(leaf)].append(position)
    return lambda leaf: positions[id(leaf)].pop(0) if positions[id(leaf)] else None
