"""What a traced value was needed for, and how to do that if it must stay traced."""

import ast
from typing import Any, NamedTuple

from .._compat import tracers
from .._compat.frames import is_in_core
from .._frames.entries import LiveFrame
from .._frames.expressions import expression_at, nodes_of
from .._frames.failing_line import find_named_values, read_source
from .._frames.holders import is_array
from .._trees.kinds import is_a
from .diagnosis import Case, read_text

_ERRORS = (
    "jax.errors.ConcretizationTypeError",
    "jax.errors.NonConcreteBooleanIndexError",
    "jax.errors.TracerArrayConversionError",
    "jax.errors.TracerIntegerConversionError",
)
_SHAPE = "Shapes must be 1D sequences of concrete values"
# A size may be a parameter of an operation. The second wording is that of JAX 0.12.2.
_PARAMETER = (
    "As of JAX v0.7, parameters to jaxpr equations must have __hash__",
    "unhashable type: 'DynamicJaxprTracer'",
)
_SLICE = ("Array slice indices must have static", "Slice entries must be static")


class Use(NamedTuple):
    fix: str
    is_a_branch: bool = False
    is_a_size: bool = False
    numpy_array: str = ""  # the one that it indexes


_BRANCH = Use("Choose with jnp.where or jax.lax.cond, in place of Python's if.", is_a_branch=True)
_MASK = Use(
    "Keep the shape fixed, and mask the elements: jnp.where(mask, x, 0) for a sum, and "
    "x.mean(where=mask) for a mean or the like."
)
_WINDOW = Use("Take a slice of a fixed size with jax.lax.dynamic_slice_in_dim.")
_UPDATE = Use("Index it with start + jnp.arange(length), in place of the slice.")
_SIZE = Use(
    "A shape cannot depend on data. Use a fixed size, and a mask for what is left over.",
    is_a_size=True,
)
_INTEGER = Use(
    "Keep it an array, with .astype(int). For a shape, use a fixed size and a mask.", is_a_size=True
)
_UNDER_GRAD = "Under grad, take a fixed number of steps, and mask the spare ones."
_BUILTINS = {"max": "max", "min": "min", "sorted": "sort", "any": "any", "all": "all"}


def is_about_a_tracer(error: BaseException) -> bool:
    """Whether JAX raises this where it needs a concrete value."""
    is_builtin = type(error) in (TypeError, IndexError)
    return is_a(error, *_ERRORS) or (
        is_builtin and read_text(error).startswith((_SHAPE, *_PARAMETER, *_SLICE))
    )


def find_use(case: Case, frame: LiveFrame, value: Any) -> Use:
    """`frame` is the user's innermost, and `value` is the traced variable on its line."""
    error, text = case.exception, read_text(case.exception)
    node = expression_at(frame.live.f_code, frame.offset)
    below = case.frames[[id(x) for x in case.frames].index(id(frame)) + 1 :]
    is_direct = all(is_in_core(x.filename) for x in below)

    if is_a(error, "jax.errors.NonConcreteBooleanIndexError"):
        return _MASK
    if text.startswith(_SLICE):
        if not tracers.has_fixed_length(case.stack):
            return _SIZE
        return _UPDATE if _writes_with_at(node) else _WINDOW
    if is_a(error, "jax.errors.TracerBoolConversionError"):
        if is_direct:
            return _find_use_in_test(frame, node)
        # A library has tested it, so only its type tells what it stands for.
        return _BRANCH if value.dtype == bool else _SIZE
    if is_direct and isinstance(node, ast.Subscript):
        return _find_use_as_index(case, frame, node)
    if is_a(error, "jax.errors.TracerArrayConversionError"):
        return Use("NumPy cannot take it. Use jax.numpy here, or return it and use NumPy outside.")
    if is_direct and isinstance(node, ast.Call) and ast.unparse(node.func) == "range":
        return Use(f"Loop with jax.lax.fori_loop, in place of range. {_UNDER_GRAD}")
    if "`int` function" in text:
        return _INTEGER
    if any(words in text for words in ("`float` function", "item()", "tolist()")):
        return Use("Keep it an array, and use jax.numpy on it. To read it, return it from the jit.")
    if "size argument" in text or "`size`" in text:
        return Use("Give that call a fixed size=, and mask the elements that it fills in.")
    return _SIZE


def _writes_with_at(node: ast.AST | None) -> bool:
    match node:
        case ast.Call(ast.Attribute(ast.Subscript(ast.Attribute(_, "at")), method)):
            return method != "get"
    return False


def _find_use_in_test(frame: LiveFrame, failing: ast.AST | None) -> Use:
    if isinstance(failing, ast.Call) and (name := ast.unparse(failing.func)) in _BUILTINS:
        fix = f"Use jnp.{name}imum, in place of Python's {name}."
        if len(failing.args) != 2:
            fix = (
                f"Use jnp.{_BUILTINS[name]}, in place of Python's {name}. It takes one array, "
                "such as jnp.array([a, b])."
            )
        return Use(fix, is_a_branch=True)
    nodes = nodes_of("".join(read_source(frame)))
    for node in nodes:
        if not isinstance(node, ast.While | ast.Assert | ast.If | ast.IfExp):
            continue
        if not node.test.lineno <= frame.lineno <= (node.test.end_lineno or 0):
            continue
        if isinstance(node, ast.While):
            fix = f"Loop with jax.lax.while_loop, in place of while. {_UNDER_GRAD}"
            return Use(fix, is_a_branch=True)
        if isinstance(node, ast.Assert) or (
            isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise)
        ):
            return Use(
                "Check it with tracefilter.raise_if, which runs under jit.", is_a_branch=True
            )
        return _BRANCH
    if any(_combines_conditions(x) for x in nodes if getattr(x, "lineno", 0) == frame.lineno):
        fix = "Combine conditions with &, | and ~, and choose with jnp.where."
        return Use(fix, is_a_branch=True)
    return Use("Keep it an array, and choose by it with jnp.where.", is_a_branch=True)


def _combines_conditions(node: ast.AST) -> bool:
    match node:
        case ast.BoolOp() | ast.UnaryOp(ast.Not()) | ast.Compare(_, [_, _, *_]):
            return True
    return False


def _find_use_as_index(case: Case, frame: LiveFrame, node: ast.Subscript) -> Use:
    index: Any = tracers.find_offender(case.stack)
    name = ast.unparse(node.value)
    container: Any = dict(find_named_values(frame)).get(name)
    if is_a(container, "numpy.ndarray") and isinstance(node.ctx, ast.Store):
        return Use(
            f"NumPy cannot take it. Make {name} with jnp, and write {name}.at[...].set(...)."
        )
    if index.dtype == bool and index.ndim:
        return _MASK
    slices = [x for x in ast.walk(node.slice) if isinstance(x, ast.Slice)]
    # NumPy asks the bound of a slice for an integer, and any other index for an array.
    if slices and is_a(case.exception, "jax.errors.TracerIntegerConversionError"):
        if not any(bounds.lower and bounds.upper for bounds in slices):
            return _SIZE
        return Use(
            f"If the slice has a fixed length, take it from jnp.asarray({name}) with "
            "jax.lax.dynamic_slice_in_dim. Otherwise use a fixed size and a mask."
        )
    if is_a(container, "numpy.ndarray"):
        return Use(f"Index jnp.asarray({name}) in its place.", numpy_array=name)
    items = list(container) if type(container) in (list, tuple) else []
    shapes = {x.shape if is_array(x) else () if type(x) in (int, float) else id(x) for x in items}
    if len(shapes) == 1 and not callable(items[0]):
        return Use(f"Make {name} one array with jnp.asarray, and index that.", is_a_branch=True)
    return Use(f"Choose among {name} with jax.lax.switch.", is_a_branch=True)
