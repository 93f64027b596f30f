"""The two sides that JAX was comparing when it refused a branch or the carry of a loop."""

from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

from .frames import is_jaxs_own


class Side(NamedTuple):
    name: str  # of a branch, or else empty
    avals: list[Any]
    jaxpr: Any  # whose first results these are, or `None` for the carry that goes in


class Mismatch(NamedTuple):
    tree: Any  # of the avals of the first side
    first: Side
    second: Side

    @property
    def is_of_a_loop(self) -> bool:
        return self.first.jaxpr is None


def read_mismatch(stack: Sequence[FrameType]) -> Mismatch | None:
    """From the frames of an error. `None` unless both sides have the same structure."""
    if len(stack) < 2 or not is_jaxs_own(stack[-1].f_code.co_filename):
        return None
    check, caller = stack[-1].f_locals, stack[-2].f_locals
    if stack[-1].f_code.co_name == "_check_carry_type":
        trees = check["in_carry"], check["out_carry"]
        names, jaxprs = ("", ""), (None, caller.get("body_jaxpr", caller.get("jaxpr")))
    elif stack[-1].f_code.co_name == "_check_branch_outputs":
        trees = check["out_avals1"], check["out_avals2"]
        names = check["name1"], check["name2"].replace("branch", "branch ")
        if "true_jaxpr" in caller:
            jaxprs = caller["true_jaxpr"], caller["false_jaxpr"]
        else:
            jaxprs = caller["jaxprs"][0], caller["jaxpr"]
    else:
        return None
    if trees[0].tree != trees[1].tree:
        return None
    first, second = map(Side, names, map(list, trees), jaxprs)
    return Mismatch(trees[0].unflatten(), first, second)
