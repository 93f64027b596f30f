"""The mistakes with integers that JAX passes over: indices, division by zero, negative powers.

Only what the user asked for is checked. `jnp.unique` and the like go out of range on purpose.
"""

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal, Var

from .._frames.expressions import keywords_at
from .._frames.registry import is_jaxs, library_of
from .._frames.stack import Frame
from .._interpret.walk import stack_of
from .._jax import equations, geometry, provenance, splicing
from .._jax.frames import array_functions
from .._jax.primitives import named
from .._jax.splicing import Spot
from .._jax.types import Rule, Values
from .._libraries.catalogue import JAX_STACK, is_model_code

_INDEXING = frozenset(
    """_getitem rewriting_take get set add subtract multiply divide power min max apply take _take
    take_along_axis put_along_axis put dynamic_slice dynamic_slice_in_dim dynamic_index_in_dim
    dynamic_update_slice dynamic_update_slice_in_dim dynamic_update_index_in_dim gather
    scatter scatter_add scatter_sub scatter_mul scatter_min scatter_max""".split()  # noqa: SIM905
)
_DIVIDING = ("div", "rem", "floor_divide", "remainder", "mod", "fmod", "divmod")
_WRAPPING_KEYWORDS = ("allow_negative_indices", "wrap_negative_indices")

# Only an equation that holds one of these can need a check.
PRIMITIVES = geometry.INDEXING | named("div rem ne")


class Condition(NamedTuple):
    """One way in which an operand can be wrong."""

    operand: Var | Literal
    as_written: Callable[[Array], Array]  # gives the part of it to check, as the user wrote it
    is_wrong: Callable[[Array], Array]  # takes that part
    message: str


class _Caller(NamedTuple):
    """How an equation was asked for."""

    functions: list[str]  # of JAX's, from the one that was called
    keywords: set[str | None]  # of that call


def add_checks(spot: Spot, eqns: list[JaxprEqn], check: Rule, poisons: bool) -> list[JaxprEqn]:
    """`eqns`, which stand for the equation at `spot`, with a check for each of its conditions.

    `check(tree, pred, fmt, values=None)` is a `raise_if` on the user's line. If it `poisons`, it
    returns the tree with NaNs and does not raise.
    """

    def run(condition: Condition, result: Array, operand: Array) -> Values:
        numbers = condition.as_written(operand)
        is_wrong = condition.is_wrong(numbers)
        if poisons:
            return [check(result, is_wrong.any(), condition.message)]
        check(numbers, is_wrong, condition.message)
        return []  # The result stays as it is.

    for condition in filter(_may_fail, _list_conditions(spot)):
        checking = functools.partial(run, condition)
        eqns = splicing.followed(eqns, spot.eqn.outvars[0], checking, [condition.operand])
    return eqns


def _may_fail(condition: Condition) -> bool:
    """A constant is looked at now."""
    if not isinstance(condition.operand, Literal):
        return True
    constant: Any = np.asarray(condition.operand.val)
    return bool(condition.is_wrong(condition.as_written(constant)).any())


def _list_conditions(spot: Spot) -> list[Condition]:
    eqn = spot.eqn
    name = equations.name_of(eqn)
    bounds = geometry.bounds(eqn)
    # JAX expands an integer power, which starts by comparing the exponent with zero.
    may_be_a_power = eqn.primitive is lax.ne_p
    may_divide = name in _DIVIDING
    if not (bounds or ((may_divide or may_be_a_power) and _takes_only_integers(eqn))):
        return []
    caller = _find_caller(spot)
    if caller is None:
        return []
    called = caller.functions[0] if caller.functions else name

    if bounds and called in _INDEXING and not _has_mode(spot, caller):
        return _list_index_conditions(eqn, bounds, called, caller)
    if may_divide and called in _DIVIDING and len(eqn.invars) == 2:
        if spot.outer and equations.name_of(spot.outer.eqn) in _DIVIDING:
            return []  # The call around it has the check.
        return [Condition(eqn.invars[1], _keep_whole, lambda x: x == 0, "Integer division by zero")]
    if may_be_a_power and called in ("pow", "power") and _is_first_comparison_of_its_call(spot):
        message = "An integer is raised to the negative power {value}"
        return [Condition(eqn.invars[0], _keep_whole, lambda x: x < 0, message)]
    return []


def _takes_only_integers(eqn: JaxprEqn) -> bool:
    for operand in eqn.invars:
        dtype = getattr(operand.aval, "dtype", bool)  # A token has none.
        if not jnp.issubdtype(dtype, np.integer):
            return False
    return True


def _keep_whole(x: Array) -> Array:
    return x


def _list_index_conditions(
    eqn: JaxprEqn, bounds: list[geometry.Bound], called: str, caller: _Caller
) -> list[Condition]:
    # A negative index counts from the end, except in `lax.gather` and its like, or on request.
    is_raw = called.startswith(("gather", "scatter"))
    wraps = not is_raw and caller.keywords.isdisjoint(_WRAPPING_KEYWORDS)
    conditions = []
    for bound in bounds:
        # The user does not see the axes of a vmap. The `along_axis` functions have their own.
        if not called.endswith("along_axis"):
            bound = bound._replace(axis=bound.axis - bound.batch_axes)
        conditions.append(_make_index_condition(eqn.invars[bound.operand], bound, wraps))
    return conditions


def _make_index_condition(operand: Var | Literal, bound: geometry.Bound, wraps: bool) -> Condition:
    shift = bound.size if wraps else 0

    def as_written(index: Array) -> Array:
        if bound.column is not None:
            index = index[..., bound.column]
        if index.dtype.itemsize < 4:  # The size may not fit in a narrow type.
            index = index.astype(np.int32)
        # JAX has added the size to a negative index.
        return index - shift * (index < 0).astype(index.dtype)

    def is_wrong(index: Array) -> Array:
        return (index < 0) | (index > bound.size - bound.length)

    axis = f"axis {bound.axis} of size {bound.size:,}"
    if bound.length > 1:
        message = f"A slice of {bound.length:,} from index {{value}} does not fit {axis}"
    else:
        message = f"Index {{value}} is out of range for {axis}"
    return Condition(operand, as_written, is_wrong, message)


def _find_caller(spot: Spot) -> _Caller | None:
    """Find how JAX was asked for the equation, or `None` if it is not to be checked."""
    lineage = [ancestor.eqn for ancestor in spot.lineage()]
    if any(provenance.phase_of(eqn, "forward") != "forward" for eqn in lineage):
        return None  # The forward pass has checked it.
    frames: list[Frame] = []
    codes: list[CodeType] = []
    for eqn in lineage:
        frames += stack_of(eqn)
        codes += provenance.recorded_code(eqn)

    depth = len(frames)  # at which the last run of JAX's own frames starts
    while depth and is_jaxs(frames[depth - 1].filename):
        depth -= 1
    functions = array_functions(frames[depth:])
    if not depth:
        return _Caller(functions, set())
    frame, code = frames[depth - 1], codes[depth - 1]
    if library_of(frame.filename) in JAX_STACK and not is_model_code(frame.filename):
        return None  # Such a library may go out of range on purpose.
    return _Caller(functions, keywords_at(code, frame.offset))


def _has_mode(spot: Spot, caller: _Caller) -> bool:
    """Whether the caller has said what to do with an index that is out of range."""
    if "mode" in caller.keywords:
        return True
    # Without its source, a mode shows only if it is not the default.
    if any(name.startswith(("dynamic", "_dynamic")) for name in caller.functions):
        return False  # Under vmap it turns into a gather that clips.
    mode = geometry.mode_of(spot.eqn)
    fills = mode == lax.GatherScatterMode.FILL_OR_DROP and "rewriting_take" in caller.functions
    return fills or mode == lax.GatherScatterMode.CLIP


def _is_first_comparison_of_its_call(spot: Spot) -> bool:
    traceback = provenance.traceback_of(spot.eqn)
    for earlier in reversed(spot.jaxpr.eqns[: spot.number]):
        if provenance.traceback_of(earlier) is not traceback:
            break
        if earlier.primitive is lax.ne_p:
            return False
    return True
