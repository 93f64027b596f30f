"""How to keep a jit from tracing the Python numbers that it is given."""

from collections.abc import Sequence

from .._jax.tracers import Input
from .._trees.kinds import is_a
from .traced_use import Use


def is_a_number(value: object) -> bool:
    """Whether it is a scalar of Python's or NumPy's, which could be a static argument."""
    return type(value) in (bool, int, float, complex) or is_a(value, "numpy.generic")


def advise_static(inputs: Sequence[Input], use: Use) -> str:
    """`inputs` are the numbers, in each jit that passes them on."""
    names: dict[str, dict[int | str, None]] = {}  # by function, in their order
    for leaf in inputs:
        assert leaf.argument is not None  # Only a jit knows what it was given.
        key, value, leaves = leaf.argument
        if is_a(value, "equinox.Module"):
            return f"Compile {leaf.function} with eqx.filter_jit, which traces only arrays."
        if value is not leaf.given and not _is_a_tuple_of_numbers(value):
            # Beside arrays it may be state, such as a step that starts as 0, and stay traced.
            if use.is_a_branch and not all(map(is_a_number, leaves)):
                return use.fix
            return f"Pass {leaf.name} as an argument of its own, named in static_argnames."
        names.setdefault(leaf.function, {})[_name_parameter(leaf, key)] = None

    additions = []
    for function, keys in names.items():
        positions = [str(key) for key in keys if isinstance(key, int)]
        keywords = [f'"{key}"' for key in keys if isinstance(key, str)]
        options = [
            _write_option("static_argnums", positions),
            _write_option("static_argnames", keywords),
        ]
        additions.append(f"{' and '.join(filter(None, options))} to the jit of {function}")
    return f"Add {', and '.join(additions)}. Each new value then compiles it again."


def _is_a_tuple_of_numbers(value: object) -> bool:
    if not issubclass(type(value), tuple):
        return False
    items = tuple.__iter__(value)  # type: ignore[arg-type, var-annotated]
    return all(is_a_number(x) or _is_a_tuple_of_numbers(x) for x in items)


def _name_parameter(leaf: Input, key: int | str) -> int | str:
    """Its name, or its position if it goes into `*args`."""
    assert leaf.argument is not None
    name, *steps = leaf.name.replace("[", ".").split(".")
    depth, value = 0, leaf.argument.value
    while isinstance(value, tuple) and value:  # The path has that many steps of its own.
        depth, value = depth + 1, value[0]
    return name if isinstance(key, int) and len(steps) <= depth else key


def _write_option(option: str, values: list[str]) -> str:
    if not values:
        return ""
    return f"{option}={values[0]}" if len(values) == 1 else f"{option}=({', '.join(values)})"
