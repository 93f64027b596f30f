"""What the code of a library's frame is for, and whose loop it runs."""

import inspect
from collections.abc import Sequence
from types import CodeType

from .._compat.frames import has_loops_of_its_own, is_for_arrays
from .._libraries.catalogue import LIFT_LOOPS
from .stack import package_of

PLUMBING = ("jax", "jaxtyping", "tracefilter", None)  # These are named as no library.
_TAKES_ANYTHING = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS  # both *args and **kwargs


def find_loop_owner(below: Sequence[CodeType]) -> str | None:
    """The library that runs a loop for ends of its own, or `None` if the user asked for the loop.

    `below` is the code of the frames between the user's line and the loop, outermost first.
    """
    owners = []
    for code in below:
        library = package_of(code.co_filename)
        if library == "jax" and has_loops_of_its_own(code.co_filename):
            owners.append((False, "JAX"))
        elif library and library not in (*PLUMBING, *LIFT_LOOPS) and not is_wrapper(code):
            owners.append((is_glue(code), library))
    # The outermost, unless that is a helper, as Equinox's jit is in front of diffrax.
    return min(owners, key=lambda owner: owner[0])[1] if owners else None


def name_code(code: CodeType) -> str:
    """A closure goes by the function that made it, and a `__call__` by its class."""
    return code.co_qualname.partition(".<locals>")[0].removesuffix(".__call__")


def is_glue(code: CodeType) -> bool:
    """Whether it is a wrapper, a transformation or a helper, whose name says little."""
    library = package_of(code.co_filename)
    full_name = name_code(code)
    is_private = full_name.rpartition(".")[2].startswith("_")
    if library == "jax":
        return is_private or not is_for_arrays(code.co_filename)
    is_hidden = is_private or full_name.startswith(("_", "<"))
    return library in PLUMBING or is_wrapper(code) or is_hidden


def is_wrapper(code: CodeType) -> bool:
    return code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING
