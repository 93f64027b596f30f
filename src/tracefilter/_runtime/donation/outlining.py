"""The `Outline` of a function under any jit, whose checks have all asked not to wait."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.tree_util import keystr

from ..._compat.calls.dispatch import Call
from ..._compat.frames import primitive_run_by
from ..._compat.types import AnyJaxpr
from ..._libraries import jits
from ..._libraries.layers import Name
from ..._trees.leaves import Leaf, PyTree
from ..as_written import Written, call_as_written, results_as_written
from ..filtered import is_packed_call, unpack_output
from .pairing import Pairs, kind_of
from .stand_ins import Outline, keeps_leaves, list_in_order, make_part


def read_outline(jaxpr: AnyJaxpr, call: Call, names: Sequence[Name]) -> Outline | None:
    """`None` if what a failed call should return is not certain."""
    if primitive_run_by(call.fn):  # The results of a bare loop are not anybody's state.
        return None
    # Each result is told by its identity. These take no memory, and constructors can read them.
    blanks = [np.broadcast_to(np.float32(0), aval.shape) for aval in jaxpr.out_avals]
    try:
        output = jax.tree.unflatten(call.out_tree, blanks)
    except Exception:  # noqa: BLE001  A constructor of the user's may refuse them.
        return None
    if is_packed_call(call.args):
        own, written_back = unpack_output(output), ()
    else:
        own, written_back = jits.split_output(output, call.fn)
    find_result = _make_finder(blanks)
    results = [find_result(leaf) for leaf in jax.tree.leaves(written_back)]
    in_place = _pair_by_path(jaxpr, results, results_as_written(call, blanks), names)
    if in_place is None:
        return None
    written = (
        Written(call.fn, call.args, call.kwargs) if jits.is_nnx(call.fn) else call_as_written(call)
    )
    find_input = _make_finder(call.inputs)
    arguments = [make_part(x, find_input) for x in list_in_order(*written)]
    traced = tuple(argument for argument in arguments if argument.positions)
    keeps = list(map(id, jax.tree.leaves(output))) == list(map(id, blanks)) and keeps_leaves(own)
    return Outline(traced, make_part(own, find_result), keeps, in_place)


def _pair_by_path(
    jaxpr: AnyJaxpr, results: list[int | None], labelled: PyTree, names: Sequence[Name]
) -> Pairs | None:
    """A variable of NNX has the same path among the results as among the arguments."""
    if not results:
        return {}
    paths = [_split(keystr(path)) for path, _ in jax.tree.leaves_with_path(labelled)]
    inputs = {_split(x.path): position for position, x in enumerate(names) if x.is_argument}
    if len(inputs) < sum(name.is_argument for name in names):  # Two paths read alike.
        return None
    pairs = Pairs()
    for result in results:
        source = None if result is None else inputs.get(paths[result])
        if result is None or source is None:
            return None
        if kind_of(jaxpr.in_avals[source]) != kind_of(jaxpr.out_avals[result]):
            return None
        pairs[result] = source
    return pairs


def _split(path: str) -> tuple[str, ...]:
    """A step may be written as an attribute on one side, and as a key on the other."""
    return tuple(re.findall(r"[^.\[\]']+", path))


def _make_finder(flat: Sequence[Leaf]) -> Callable[[Leaf], int | None]:
    """It gives the position of a leaf. One that stands there twice has its positions in turn."""
    positions = defaultdict[int, list[int]](list)
    for position, leaf in enumerate(flat):
        positions[id(leaf)].append(position)
    return lambda leaf: positions[id(leaf)].pop(0) if positions[id(leaf)] else None
