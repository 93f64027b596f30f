"""The origin of a finite value that a check objected to."""

from collections.abc import Sequence

from ..._frames.stack import Stack
from ..._jax.primitives import COMPARISONS, named
from ..._libraries.layers import Name
from ..._report import facts
from ..._report.origin import Origin, add_fact
from ..diagnosis.blame import Blame, locate
from ..diagnosis.describe import Case, describe_place
from ..follow import Route
from ..replay.elements import Element, search
from ..replay.graph import Graph, Output
from ..upstream import is_scalar_constant
from ..words.numbers import format_element
from ..words.source import find_library_frame
from .advice import advise
from .descent import Descent
from .faults import Fault, judge_size
from .inquiry import Inquiry, Question
from .telling import tell, with_advice

_LOGIC = named("and convert_element_type not or reduce_and reduce_or")
_STEPS = 50


def explain_mark(
    mark: Element, graph: Graph, names: Sequence[Name], caller: Stack
) -> Origin | None:
    """`mark` is a true element of a check's mask. `None` if no one thing is to blame."""
    comparison = _find_comparison(mark)
    # What a library compares, such as its count of steps, means nothing to the user.
    if comparison is None or find_library_frame(comparison.operation):
        return None
    compared = sorted(
        comparison.operands() or [], key=lambda x: (is_scalar_constant(x.source), -abs(x.value))
    )
    value, bound = compared[0], compared[-1].value
    question = Question(value, _judge(value, bound), mark, lambda marked: not marked)
    inquiry = Inquiry(question, names, Descent())
    inquiry.pursue()
    descent = inquiry.descent
    if not (inquiry.reason or descent.end):
        return None
    furthest = descent.end or descent.furthest
    results = furthest.results() if furthest else []
    loss = inquiry.trial and inquiry.trial.loss
    first = inquiry.wrap or (loss.result if loss else next(iter(results), comparison))
    trail = tuple(dict.fromkeys(locate(x.operation) for x in [first, *results, comparison]))
    blame = Blame(first, first.operation, None, None, locate(first.operation), trail)
    origin = describe_place(Case(Route([], None), blame, None, "check", None, graph, names), caller)
    origin = add_fact(tell(origin, inquiry), facts.FailedOn(format_element(value)))
    return with_advice(origin, advise(inquiry, None))


def _find_comparison(mark: Element) -> Element | None:
    """The comparison of numbers that decided a boolean."""
    element: Element | None = mark
    for _ in range(_STEPS):
        if element is None:
            return None
        if same := element.across():
            element = same
        elif not isinstance(element.source, Output):
            return None
        elif _compares_numbers(element):
            return element
        else:
            element = element.copied() or _find_decider(element)
    return None


def _compares_numbers(result: Element) -> bool:
    operands = result.operands() or []
    is_of_flags = any(_is_a_flag(x) for x in operands)
    return result.operation.primitive in COMPARISONS and len(operands) == 2 and not is_of_flags


def _is_a_flag(element: Element) -> bool:
    return bool(element.source.aval.dtype == bool)


def _find_decider(result: Element) -> Element | None:
    """The boolean that made a step of logic come out as it did."""
    primitive = result.operation.primitive
    if primitive not in _LOGIC | COMPARISONS:
        return None
    parts = [part for part in result.parts() or () if not is_scalar_constant(part[0])]
    if len(parts) == 1 and (operands := result.operands()):
        return next(x for x in operands if x.source is parts[0][0])
    for source, region in parts:
        for equal in search(result.scope, source, region, lambda x: x == result.value):
            return equal
    return None


def _judge(compared: Element, bound: complex) -> Fault:
    value = compared.value
    if value.real < 0 <= bound.real:
        return Fault.NEGATIVE
    size = judge_size(compared)
    is_beyond = abs(value) >= abs(bound) if size is Fault.LARGE else abs(value) <= abs(bound)
    return size if is_beyond else Fault.VALUE
