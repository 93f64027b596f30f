"""A traced value where a concrete one is needed: which variable it is, and why it is traced.

The fix depends on both why it is traced and what it was needed for, which `traced_use.py` finds.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._frames.entries import LiveFrame
from .._frames.failing_line import find_named_values
from .._frames.holders import find_held, list_own_frames
from .._frames.registry import is_library
from .._jax import tracers
from .._jax.tracers import Input, Tracer
from .._values.text import one_line
from . import traced_use
from .diagnosis import Case, Diagnosis, keep_link, read_text

_LOOPS = ("scan", "while_loop", "while_body", "while_cond", "fori_loop")
_PYTHON_NUMBERS = (bool, int, float, complex)


class _Sources(NamedTuple):
    """All that a traced value was computed from."""

    ancestors: list[Tracer]  # nearest first
    data: list[tuple[Tracer, Input | None]]  # what has no value until the program runs
    numbers: list[
        list[Input]
    ]  # for each Python number, the jits that passed it on, outermost first
    others: list[Input]  # arguments of a transformation whose values are not known


def diagnose(case: Case) -> Diagnosis | None:
    if not traced_use.is_about_a_tracer(case.exception):
        return None
    offender, frames = tracers.find_offender(case.stack), list_own_frames(case.frames)
    if offender is None or not frames or tracers.has_leaked(offender, case.stack):
        return None
    tracer, is_mapped = tracers.peel(offender)
    sources = _Sources([], [], [], [])
    if tracer is not None:
        _add_sources(sources, tracer, case, [])
    variable, value = _find_variable(frames[-1], offender, sources.ancestors)
    use = traced_use.find_use(case, frames[-1], value)

    fix = use.fix
    if use.numpy_array:
        reason = f"cannot index the NumPy array {use.numpy_array}"
    elif is_mapped and not sources.data:
        reason = "differs between the rows of a vmap"
    elif tracer is None:
        reason = "is being differentiated"
    elif sources.data:
        reason = _word_data(*sources.data[0], variable, frames)
    elif sources.others:
        reason = _word_input(sources.others[0], variable, "operand")
        fix = "If that is a Python number or flag, close over it in place of passing it."
    elif sources.numbers:
        reason, fix = _word_numbers(sources.numbers, variable, use)
    else:
        reason, fix = _word_constants(case, sources.ancestors)
    joint = ", so it" if use.numpy_array else ", because it"
    lines = one_line(f"{variable or 'This value'} is traced{joint} {reason}."), one_line(fix)
    return Diagnosis(lines, message=_shorten(read_text(case.exception)), silences_others=True)


def _add_sources(sources: _Sources, tracer: Tracer, case: Case, jits: list[Input]) -> None:
    """`jits` are the inner ones that `tracer` was passed to."""
    for ancestor in tracers.list_ancestors(tracer):
        sources.ancestors.append(ancestor)
        if sources.data:  # One is enough, and a model may have very many.
            continue
        argument = tracers.read_input(ancestor, case.stack) if tracers.is_root(ancestor) else None
        if argument is None:
            is_mapped = (
                tracers.is_root(ancestor) and tracers.peel(tracers.read_constant(ancestor))[1]
            )
            if is_mapped or tracers.has_effects(ancestor):
                sources.data.append((ancestor, None))
            continue
        outer, is_mapped = tracers.peel(argument.given)
        if type(argument.given) in _PYTHON_NUMBERS:
            sources.numbers.append([argument, *jits])
        elif outer is not None and not is_mapped and not argument.given.ndim:  # type: ignore[attr-defined]
            count = len(sources.data) + len(sources.numbers) + len(sources.others)
            _add_sources(sources, outer, case, [argument, *jits])
            if count == len(sources.data) + len(sources.numbers) + len(sources.others):
                sources.data.append((ancestor, argument))
        elif argument.siblings or argument.transformation in _LOOPS or ancestor.ndim:
            sources.data.append((ancestor, argument))
        else:
            sources.others.append(argument)


def _find_variable(
    frame: LiveFrame, offender: Tracer, ancestors: Sequence[Tracer]
) -> tuple[str | None, Any]:
    """The name on the line that is nearest to the offending value, and its value."""
    distances = {id(tracer): number for number, tracer in enumerate([offender, *ancestors])}
    found = []
    for name, value in find_named_values(frame):
        if tracers.is_tracer(value):
            known = (distances.get(id(x)) for x in (value, tracers.peel(value)[0]))
            distance = next((x for x in known if x is not None), None)
            if distance is not None:
                found.append((distance, name, value))
    return min(found, key=lambda item: item[0])[1:] if found else (None, offender)


def _word_data(
    root: Tracer, argument: Input | None, variable: str | None, frames: Sequence[LiveFrame]
) -> str:
    if argument is None:
        return "depends on data that the program reads as it runs"
    if argument.transformation in _LOOPS:
        return "changes from one step of a loop to the next"
    # A library's jit has names of its own for the arguments.
    outermost = next((frame for frame in frames if frame.name == argument.function), None)
    parameters = outermost.live.f_locals.items() if outermost else ()
    held = find_held(parameters, lambda x: tracers.is_tracer(x) and tracers.peel(x)[0] is root)
    names = [found.path for found in held]
    if argument.name in names or not (names or argument.name.startswith("dynamic_")):
        return _word_input(argument, variable, "array argument")
    if names:
        return _word_input(argument._replace(name=names[0]), variable, "array argument")
    return f"depends on an array argument of {_name_function(argument)}"


def _word_input(argument: Input, variable: str | None, kind: str) -> str:
    if variable == argument.name:
        return f"is an {kind} of {_name_function(argument)}"
    return f"depends on the {kind} {argument.name} of {_name_function(argument)}"


def _name_function(argument: Input) -> str:
    if argument.transformation == "jit":
        return f"the jitted {argument.function}"
    return f"{argument.function}, under {argument.transformation}"


def _word_numbers(
    numbers: list[list[Input]], variable: str | None, use: traced_use.Use
) -> tuple[str, str]:
    first = numbers[0][0]
    kind = "flag" if type(first.given) is bool else "number"
    reason = f"{_word_input(first, variable, 'argument')}, which traces even a Python {kind}"
    by_function: dict[str, dict[str, None]] = {}
    for chain in numbers:
        for argument in chain:
            by_function.setdefault(argument.function, {})[argument.name] = None
    inside = [x for chain in numbers for x in chain if not x.name.isidentifier()]
    if inside:
        # Beside arrays it may be state, such as a step that starts as 0, which must stay traced.
        is_with_arrays = any(type(x) not in _PYTHON_NUMBERS for x in inside[0].siblings)
        if is_with_arrays and use.is_a_branch:
            return reason, use.fix
        return reason, f"Pass {inside[0].name} as an argument of its own, named in static_argnames."
    additions = []
    for function, names in by_function.items():
        quoted = ", ".join(f'"{name}"' for name in names)
        value = quoted if len(names) == 1 else f"({quoted})"
        additions.append(f"static_argnames={value} to the jit of {function}")
    return reason, f"Add {', and '.join(additions)}. Each new value then compiles it again."


def _word_constants(case: Case, ancestors: Sequence[Tracer]) -> tuple[str, str]:
    """For a value that depends on no argument."""
    import jax

    place = ""
    for code, lineno in tracers.list_makers(ancestors[0]):
        if not is_library(code.co_filename):
            place = f" at {one_line(case.label(code.co_filename))}:{lineno}"
            break
    reason = f"is computed with JAX{place}, whose results are traced even if they are constant"
    is_of_an_array = False
    for tracer in ancestors:
        constant = tracers.read_constant(tracer) if tracers.is_root(tracer) else None
        is_random = jax.dtypes.issubdtype(tracer.dtype, jax.dtypes.prng_key)
        is_of_an_array |= is_random or type(constant).__name__ == "ArrayImpl"
    if is_of_an_array:
        return reason, "It depends on no argument, so compute it before the function is traced."
    return reason, "Compute it with Python's arithmetic, math or NumPy, as in math.prod(x.shape)."


def _shorten(message: str) -> str:
    """Keep what went wrong, less the advice that follows it."""
    first, second, *_ = [*message.split("\n"), ""]
    first = first.partition(" To index an array")[0]
    if second and not second.startswith(("The error occurred", "If using", "See http")):
        first += "\n" + second.partition(". ")[0].rstrip(".") + "."
    return keep_link(first, message)
