"""Advice to guard an operand, which is right only where it changes nothing that matters."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._compat.primitives import named
from ..culprits import infinities
from ..diagnosis.describe import Case
from ..replay.arithmetic import read_part, read_terms
from ..replay.elements import Element, whole
from ..upstream import is_scalar_constant
from ..words.source import name_function_briefly
from .inquiry import Inquiry
from .ownership import is_called_directly, is_users, is_written_out

# The range in which each of these is finite, edges included.
_CLOSED_DOMAINS = {
    "sqrt": (0, math.inf),
    "pow": (0, math.inf),
    "acos": (-1, 1),
    "asin": (-1, 1),
    "acosh": (1, math.inf),
}
_ROUNDINGS = 8  # the errors of so many roundings count as being at the edge
_FAILING_AT_ZERO = named("log log2 rsqrt")
_TINY = 1e-20  # The second derivative of its root is still finite in float32.
_UNNOTICED = 1e-7  # times the smallest number that it is added to


def advise_on_clip(inquiry: Inquiry, case: Case) -> str | None:
    """Only if the true operand is on the edge of the domain, and a rounding put it outside."""
    taker = case.finding.taker if case.finding else None
    if case.cause != "domain" or not taker or not is_called_directly(taker):
        return None
    operand, trial = inquiry.question.subject, inquiry.trial
    domain = _CLOSED_DOMAINS.get(taker.operation.primitive.name)
    if domain is None or not isinstance(operand.value, float) or _fails_at_the_edge(case):
        return None
    edge = min(max(operand.value, domain[0]), domain[1])
    rounding = _ROUNDINGS * float(jnp.finfo(operand.source.aval.dtype).eps)
    if abs(operand.value - edge) > rounding * (abs(edge) or _find_scale(inquiry)):
        return None
    if edge and trial and abs(trial.subject - edge) > _ROUNDINGS * float(np.finfo("f4").eps):
        return None
    # What cancels to a number above zero has lost that number, and a clip would give zero for it.
    if not edge and (trial is None or trial.subject > 1e-6 * abs(operand.value)):
        return None
    clip = "jnp.clip(x, -1, 1)" if domain[1] == 1 else f"jnp.maximum(x, {edge})"
    return f"That is within rounding of {edge}, so clip the input, as in {clip}."


def _fails_at_the_edge(case: Case) -> bool:
    """Whether the clipped result would be differentiated, or might be divided by."""
    for result in case.route.results[1:]:
        operands = result.operands() or []
        primitive = result.operation.primitive
        if primitive in _FAILING_AT_ZERO or (
            primitive is lax.div_p and np.isnan(operands[1].value)
        ):
            return True
    return any(line.backward for line in case.blame.trail)


def _find_scale(inquiry: Inquiry) -> float:
    """The total size of the terms of the sum that gave the operand."""
    sums = filter(None, map(read_terms, inquiry.descent.results()))
    return max((float(np.abs(terms.values).sum()) for terms in sums), default=0)


def advise_on_point(inquiry: Inquiry, case: Case) -> str | None:
    """At a point with no derivative or no logarithm, a guard is right only if a zero cancels it."""
    taker, first_nan = case.finding.taker if case.finding else None, case.blame.first_nan
    if not (taker and first_nan and is_users(taker.operation) and _is_cancelled(first_nan)):
        return None
    name, operand = taker.operation.primitive.name, inquiry.question.subject
    if case.cause == "domain":
        is_product = first_nan.operation.primitive is lax.mul_p and not case.blame.line.backward
        if name == "log" and operand.value == 0 and is_product and is_called_directly(taker):
            return "To take 0 * log(0) as 0, write that product with jax.scipy.special.xlogy."
    if case.cause != "no_derivative" or _leaves_an_infinity(first_nan):
        return None
    if name_function_briefly(taker.operation) in ("abs", "absolute"):
        return "For the square of a modulus, write z.real**2 + z.imag**2."
    how = " in float32" if taker.source.aval.dtype.itemsize < 4 else ""
    if name == "sqrt" and (tiny := _choose_tiny_number(operand)):
        if is_called_directly(taker):
            return f"Add a tiny number under the root{how}, such as {tiny:g}."
        example = f"jnp.sqrt(squares + {tiny:g})"
        return f"Write that root yourself{how}, with a tiny number under it, as in {example}."
    # A clip has no slope, which is right only if its input has none either.
    is_input_flat = first_nan.operation.call != taker.operation.call
    if name in ("acos", "asin") and is_called_directly(taker) and is_input_flat:
        example = "jnp.clip(x, -1 + 1e-7, 1 - 1e-7)"
        return f"Clip the input to just inside that point{how}, as in {example}."
    return None


def _is_cancelled(nan: Element) -> bool:
    """Whether a zero or an opposite infinity met the infinity."""
    if read_terms(nan):
        return True
    values = [operand.value for operand in nan.operands() or ()]
    return nan.operation.primitive in named("div mul") and 0 in values


def _leaves_an_infinity(element: Element) -> bool:
    """Then a slope really is infinite, and a guard would make an arbitrary number of it."""
    scope = element.scope
    while scope.parent:
        scope = scope.parent
    goal = scope.replay.goal
    if goal and goal.bodies:  # The check is in a loop or a branch, whose results are not at hand.
        return False
    results = goal.operands if goal else scope.graph.outputs
    return any(infinities(scope, [(x, whole(x)) for x in results]))


def _choose_tiny_number(operand: Element) -> float | None:
    """It must not change the other elements, whose units may be small."""
    others = read_part(operand.scope, operand.source, whole(operand.source))
    if others is None:
        return _TINY
    smallest = float(np.abs(others[np.isfinite(others) & (others != 0)]).min(initial=1))
    tiny = min(_TINY, 10.0 ** math.floor(math.log10(smallest * _UNNOTICED)))
    return tiny if tiny > np.finfo("f4").tiny else None


def advise_on_lost_constant(inquiry: Inquiry, case: Case) -> str | None:
    """JAX rounds a constant while it traces, so one that became zero is so in the trial too."""
    for result in [*inquiry.descent.results(), *filter(None, [case.blame.result])]:
        op, dtype = result.operation, result.source.aval.dtype
        # A bound of zero is most often meant, unless the dtype cannot hold the usual 1e-8.
        uses = named("add div mul max") if dtype == np.float16 else named("add div mul")
        is_zero = result.value == 0 or result == case.blame.result
        if not is_zero or op.primitive not in uses or not is_written_out(op, "clip", "maximum"):
            continue
        constants = [x.value for x in result.operands() or () if is_scalar_constant(x.source)]
        if op.phase == "forward" and any(isinstance(x, float) and x == 0 for x in constants):
            wider = "float32" if dtype.itemsize < 4 else "float64"
            return f"If you wrote a tiny constant there, it is 0.0 in {dtype}, so use {wider}."
    return None
