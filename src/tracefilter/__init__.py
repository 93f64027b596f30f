"""Short, exact and readable failures for JAX programs."""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._boundary.api_boundary import api_boundary as api_boundary
    from ._checks.api import raise_if as raise_if
    from ._checks.api import raise_if_grad as raise_if_grad
    from ._checks.predicates import nonfinite as nonfinite
    from ._frames.registry import exclusions as exclusions
    from ._frames.registry import hide_in_tracebacks as hide_in_tracebacks
    from ._frames.registry import register_exclusion as register_exclusion
    from ._frames.registry import show_in_tracebacks as show_in_tracebacks
    from ._frames.registry import unregister_exclusion as unregister_exclusion
    from ._report.errors import CheckError as CheckError
    from ._report.errors import CheckWarning as CheckWarning
    from ._report.origin import Origin as Origin
    from ._report.report import Report as Report

# Names load on first use, so that importing tracefilter imports neither JAX nor rich.
_HOMES = {
    "CheckError": "_report.errors",
    "CheckWarning": "_report.errors",
    "Origin": "_report.origin",
    "Report": "_report.report",
    "api_boundary": "_boundary.api_boundary",
    "exclusions": "_frames.registry",
    "hide_in_tracebacks": "_frames.registry",
    "nonfinite": "_checks.predicates",
    "raise_if": "_checks.api",
    "raise_if_grad": "_checks.api",
    "register_exclusion": "_frames.registry",
    "show_in_tracebacks": "_frames.registry",
    "unregister_exclusion": "_frames.registry",
}

if not _typing.TYPE_CHECKING:  # A visible __getattr__ would let misspelt names type-check.
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = getattr(_importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
        globals()[name] = value
        return value

    def __dir__() -> list[str]:
        return list(__all__)
