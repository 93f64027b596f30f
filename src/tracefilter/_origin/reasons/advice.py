"""The advice, if there is any that would mend the program and not hide its fault."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import geometry
from ..._jax.primitives import named
from ..._values.text import one_line
from ..diagnosis.describe import Case
from ..replay.arithmetic import read_terms
from ..replay.elements import Element
from ..replay.graph import Operation, Output
from ..upstream import is_scalar_constant
from ..words.source import find_library_frame, name_function_briefly
from .faults import Fault
from .inquiry import Inquiry
from .precision import Kind

# The range in which each of these is finite, edges included.
_CLOSED_DOMAINS = {
    "sqrt": (0, math.inf),
    "pow": (0, math.inf),
    "acos": (-1, 1),
    "asin": (-1, 1),
    "acosh": (1, math.inf),
}
_ROUNDINGS = 8  # the errors of so many roundings count as being at the edge
_SUSPECT = 1e6  # An argument of this size may be meant, or may be the fault.
_EXPONENTIALS = named("cosh exp exp2 expm1 sinh")
_SUMMING = geometry.VIEWS | named("add mul reduce_sum reshape sub")
_LOGARITHMS = named("log log1p log2")


def advise(inquiry: Inquiry, case: Case | None) -> str | None:
    """There is no `case` for a check that failed on finite values."""
    if inquiry.reason == "growth":
        return _advise_on_growth(inquiry)
    if inquiry.wrap:
        return "Convert to floats before that operation, or use a wider integer."
    if case and not inquiry.is_abnormal:
        for advise_on in _advise_on_clip, _advise_on_exponential, _advise_on_logarithm:
            if advice := advise_on(inquiry, case):
                return advice
    if inquiry.reason == "precision":
        return _advise_on_precision(inquiry, case)
    if case and case.finding:
        advice = case.finding.advice or _advise_on_point(case) or _advise_on_lost_guard(inquiry)
        if advice and (case.finding.advice or not inquiry.is_abnormal):
            return advice
    return _point_upstream(inquiry)


def _advise_on_growth(inquiry: Inquiry) -> str:
    assert inquiry.descent.course
    if inquiry.descent.course.is_backward:
        return "Differentiate through fewer steps, or make each step amplify its input less."
    return "Unless that growth is meant, take a shorter step or a lower learning rate."


def _advise_on_clip(inquiry: Inquiry, case: Case) -> str | None:
    """Only if the true operand is on the edge of the domain, and a rounding put it outside."""
    taker = case.finding and case.finding.taker
    if case.cause != "domain" or not taker or not _is_called_directly(taker):
        return None
    operand, trial = inquiry.question.subject, inquiry.trial
    domain = _CLOSED_DOMAINS.get(taker.operation.primitive.name)
    if domain is None or case.blame.line.backward or not isinstance(operand.value, float):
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


def _find_scale(inquiry: Inquiry) -> float:
    """The total size of the terms of the sum that gave the operand."""
    sums = filter(None, map(read_terms, inquiry.descent.results()))
    return max((float(np.abs(terms.values).sum()) for terms in sums), default=0)


def _advise_on_exponential(inquiry: Inquiry, case: Case) -> str | None:
    """An exponential that is only undone again need never be computed."""
    result = case.blame.result
    if case.cause != "overflow" or not result or not _is_called_directly(result):
        return None
    if result.operation.primitive not in _EXPONENTIALS:
        return None
    if inquiry.trial and inquiry.trial.mends and not inquiry.result_fits:
        return None
    users = _list_final_users(result.operation)
    if users and all(op.primitive in _LOGARITHMS | {lax.div_p} for op in users):
        if any(op.primitive in _LOGARITHMS for op in users):
            return "Compute the logarithm directly, as logsumexp, logaddexp and softplus do."
        if any(map(_divides_by_infinity, case.route.results)) or case.blame.trail[-1].backward:
            return "Subtract the largest value before exp, as softmax and sigmoid do."
    return None


def _list_final_users(first: Operation) -> list[Operation]:
    """The operations of the forward pass in which its result ends up, past sums and scalings."""
    reached, users = {first}, list[Operation]()
    for op in first.graph.operations[first.order :]:
        makers = {x.operation for x in op.operands if isinstance(x, Output)} & reached
        if op.phase == "backward" or not makers:
            continue
        users = [x for x in users if x not in makers] + [op]
        is_scaling = op.primitive is lax.div_p and is_scalar_constant(op.operands[1])
        if op.primitive in _SUMMING or is_scaling:
            reached.add(op)
    return users


def _divides_by_infinity(result: Element) -> bool:
    operands = result.operands() or []
    return result.operation.primitive is lax.div_p and bool(np.isinf(operands[1].value))


def _advise_on_logarithm(inquiry: Inquiry, case: Case) -> str | None:
    """The logarithm of a number that is too close to zero for its dtype is an ordinary number."""
    taker = case.finding.taker if case.finding else None
    if not taker or taker.operation.primitive not in _LOGARITHMS or not _is_called_directly(taker):
        return None
    underflows = inquiry.loss and inquiry.loss.kind is Kind.UNDERFLOW
    saturates = any(map(_has_saturated, inquiry.descent.results()))
    if inquiry.question.subject.value == 0 and (underflows or saturates):
        return "Compute the logarithm directly, as log_softmax, log_sigmoid, logcdf and slogdet do."
    return None


def _has_saturated(result: Element) -> bool:
    primitive = result.operation.primitive
    if primitive is lax.logistic_p:
        return result.value in (0, 1)
    return primitive in named("erfc exp") and result.value == 0


def _advise_on_precision(inquiry: Inquiry, case: Case | None) -> str | None:
    loss = inquiry.loss
    if loss is None:  # A matrix may be too close to singular. Otherwise it may be mere luck.
        is_matrix = case and case.cause in ("not_positive_definite", "singular_matrix")
        return "Build the matrix and factor it in float64." if is_matrix else None
    is_half = loss.result.source.aval.dtype.itemsize < 4
    wider = "float32" if is_half and loss.fits_float32 else "float64"
    if not inquiry.result_fits:
        return "If a result of that size is meant, compute it in float64."
    for end in inquiry.descent.argument[:1]:
        if inquiry.source and end.fault is Fault.LARGE and abs(end.element.value) >= _SUSPECT:
            path = one_line(inquiry.source.path)
            return f"If {path} is meant to be so large, compute this in {wider}, or in other units."
    if loss.kind is Kind.OVERFLOW and inquiry.descent.constant:
        return f"If that constant is only a scale, lower it. If not, compute this in {wider}."
    if loss.kind is Kind.CANCELLATION and _is_written_out(loss.result.operation):
        return f"Rearrange that line so that it does not cancel, or compute it in {wider}."
    if loss.kind is Kind.ROUNDING and _is_users(loss.result.operation):
        return f"Use a formula that does not pass through that number, or compute it in {wider}."
    return f"Compute it in {wider}."


def _advise_on_point(case: Case) -> str | None:
    """At a point with no derivative or no logarithm, a guard is right only if a zero cancels it."""
    taker, first_nan = case.finding and case.finding.taker, case.blame.first_nan
    if not taker or not first_nan or not _is_users(taker.operation):
        return None
    name, function = taker.operation.primitive.name, name_function_briefly(taker.operation)
    if not _cancels_an_infinity(first_nan):
        return None
    if case.cause == "domain" and name == "log" and _is_called_directly(taker):
        is_entropy = first_nan.operation.primitive is lax.mul_p and not case.blame.line.backward
        if is_entropy and (taker.operands() or [])[0].value == 0:
            return "To take 0 * log(0) as 0, write that product with jax.scipy.special.xlogy."
    if case.cause != "no_derivative":
        return None
    if function in ("abs", "absolute"):
        return "For the square of a modulus, write z.real**2 + z.imag**2."
    how = " in float32" if taker.source.aval.dtype.itemsize < 4 else ""
    if name == "sqrt" and _is_called_directly(taker):
        return f"Add a tiny number under the root{how}, such as 1e-20."
    if name == "sqrt":
        example = "jnp.sqrt(squares + 1e-20)"
        return f"Write that root yourself{how}, with a tiny number under it, as in {example}."
    if name in ("acos", "asin") and _is_called_directly(taker):
        example = "jnp.clip(x, -1 + 1e-7, 1 - 1e-7)"
        return f"Clip the input to just inside that point{how}, as in {example}."
    return None


def _cancels_an_infinity(nan: Element) -> bool:
    """Whether a zero or an opposite infinity met it. If not, the slope really is infinite."""
    if read_terms(nan):
        return True
    values = [operand.value for operand in nan.operands() or ()]
    return nan.operation.primitive in named("div mul") and 0 in values


def _advise_on_lost_guard(inquiry: Inquiry) -> str | None:
    """JAX rounds a constant while it traces, so the usual 1e-8 is zero in the float64 trial too."""
    for result in inquiry.descent.results():
        op = result.operation
        if result.value != 0 or result.source.aval.dtype != np.float16:
            continue
        has_guard = op.primitive in named("add max") and any(map(is_scalar_constant, op.operands))
        if has_guard and _is_written_out(op, "clip", "maximum"):
            return "Your guard against zero is itself 0.0 in float16, so compute this in float32."
    return None


def _point_upstream(inquiry: Inquiry) -> str | None:
    if inquiry.reason == "argument" and inquiry.source:
        path = one_line(inquiry.source.path)
        if inquiry.is_abnormal and inquiry.source.layer:
            return f"{path} was already so when the call began, so look at what last changed it."
        return f"Look at where {path} gets that value. If it is meant, this code must allow for it."
    return None


def _is_users(op: Operation) -> bool:
    """Whether it is in the user's code, or in a function of JAX's that this calls."""
    return bool(op.own_call) and find_library_frame(op) is None


def _is_written_out(op: Operation, *functions: str) -> bool:
    """Whether the user wrote it as an operator, or as one of these functions."""
    return _is_users(op) and name_function_briefly(op) in ("", *functions)


def _is_called_directly(result: Element) -> bool:
    """Whether the user's expression is this very operation, so that they can change its input."""
    name = result.operation.primitive.name
    other_names = {"log": ("log2", "log10"), "pow": ("power",)}.get(name, ())
    return _is_written_out(result.operation, name, f"arc{name[1:]}", *other_names)
