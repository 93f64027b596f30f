"""Advice to use a formula that gives the same answer, and stays within the range of its dtype."""

import numpy as np
from jax import lax

from ..._compat import geometry
from ..._compat.primitives import named
from ..diagnosis.describe import Case
from ..replay.elements import Element
from ..replay.graph import Operation, Output
from ..upstream import is_scalar_constant
from .inquiry import Inquiry
from .ownership import is_called_directly
from .precision import Kind

_EXPONENTIALS = named("exp exp2")
_LOGARITHMS = named("log log1p log2")
# Past these, a common factor of the exponentials is still a common factor.
_SUMMING = geometry.VIEWS | named("add gather mul reduce_sum reshape select_n slice")


def advise_on_exponential(inquiry: Inquiry, case: Case) -> str | None:
    """An exponential that is only undone again, by a logarithm or a quotient, need not be taken."""
    out_of_range = [case.blame.result] if case.cause == "overflow" else []
    if case.cause == "division_by_zero":
        out_of_range = [x for x in inquiry.descent.results() if x.value == 0]
    result = next((x for x in out_of_range if x and x.operation.primitive in _EXPONENTIALS), None)
    if result is None or not is_called_directly(result):
        return None
    if inquiry.trial and inquiry.trial.mends and not inquiry.result_fits:
        return None
    users = {op.primitive for op in _list_final_users(result.operation)}
    if not users or users - _LOGARITHMS - {lax.div_p}:
        return None
    if users & _LOGARITHMS:
        return "Compute the logarithm directly, as logsumexp, logaddexp and softplus do."
    if any(map(_divides_like_by_like, case.route.results)) or case.blame.trail[-1].backward:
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


def _divides_like_by_like(result: Element) -> bool:
    """Whether it is infinity over infinity, or zero over zero."""
    values = [operand.value for operand in result.operands() or ()]
    are_alike = bool(np.isinf(values).all()) or not any(values)
    return result.operation.primitive is lax.div_p and are_alike


def advise_on_logarithm(inquiry: Inquiry, case: Case) -> str | None:
    """The logarithm of a number that is too close to zero for its dtype is an ordinary number."""
    taker = case.finding.taker if case.finding else None
    if not taker or taker.operation.primitive not in _LOGARITHMS or not is_called_directly(taker):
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
