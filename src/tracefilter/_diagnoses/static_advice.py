"""How to keep a jit from tracing the Python numbers that it is given."""

import re
from collections.abc import Iterable, Sequence

from .._compat.tracers import Argument, Input
from .._trees.kinds import is_a
from .traced_use import Use

RECOMPILES = "Each new value then compiles it again."


def is_a_number(value: object) -> bool:
    """Whether it is a scalar of Python's or NumPy's, which could be a static argument."""
    return type(value) in (bool, int, float, complex) or is_a(value, "numpy.generic")


def advise_static(inputs: Sequence[Input], use: Use) -> str:
    """`inputs` are the numbers, in each jit that passes them on."""
    arguments: dict[str, dict[int | str, Argument]] = {}  # by function, in their order
    lists: dict[str, None] = {}
    for leaf in inputs:
        argument = leaf.argument
        assert argument is not None  # Only a jit knows what it was given.
        if argument.key in arguments.get(leaf.function, ()):
            continue
        if is_a(argument.value, "equinox.Module"):
            return f"Compile {leaf.function} with eqx.filter_jit, which traces only arrays."
        if argument.value is not leaf.given:
            # It may be state, such as a step that starts as 0 and comes back as an array.
            is_state = type(leaf.given) is float or not all(map(is_a_number, argument.leaves))
            if use.is_a_branch and is_state:
                return use.fix
            if type(argument.value) is list and all(map(is_a_number, argument.value)):
                lists[argument.keyword or "that list"] = None
            elif not _is_a_tuple_of_numbers(argument.value):
                return f"Pass {leaf.name} as an argument of its own, named in static_argnames."
        if isinstance(argument.key, int) and re.split(r"[.\[]", leaf.name)[0] != argument.keyword:
            argument = argument._replace(keyword=None)  # A decorator may have moved it.
        arguments.setdefault(leaf.function, {})[argument.key] = argument

    changes = [
        f"{_write_options(list(own.values()))} on the jit of {function}"
        for function, own in arguments.items()
    ]
    tuples = f", and pass {' and '.join(lists)} as a tuple" if lists else ""
    return f"Set {', and '.join(changes)}{tuples}. {RECOMPILES}"


def _is_a_tuple_of_numbers(value: object) -> bool:
    if not issubclass(type(value), tuple):
        return False
    items = tuple.__iter__(value)  # type: ignore[arg-type, var-annotated]
    return all(is_a_number(x) or _is_a_tuple_of_numbers(x) for x in items)


def _write_options(arguments: Sequence[Argument]) -> str:
    """JAX matches names to positions only if it is given one option, so mind those it has."""
    static = arguments[0].static
    if not static and all(argument.keyword for argument in arguments):
        return _write_option("static_argnames", [f'"{x.keyword}"' for x in arguments])
    keys = [argument.key for argument in arguments]
    options = []
    if any(isinstance(key, int) for key in keys):
        positions = sorted(key for key in (*static, *keys) if isinstance(key, int))
        options.append(_write_option("static_argnums", map(str, positions)))
    if any(isinstance(key, str) for key in keys):
        names = [f'"{key}"' for key in (*static, *keys) if isinstance(key, str)]
        options.append(_write_option("static_argnames", names))
    return " and ".join(options)


def _write_option(option: str, values: Iterable[str]) -> str:
    first, *rest = values
    return f"{option}=({', '.join([first, *rest])})" if rest else f"{option}={first}"
