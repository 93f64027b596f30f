"""Short, exact and readable failures for JAX programs.

PYTEST_DONT_REWRITE: as a plugin, it would otherwise draw a warning if imported before pytest.
"""

import importlib as _importlib
import typing as _typing

if _typing.TYPE_CHECKING:
    from ._boundary.api_boundary import api_boundary as api_boundary
    from ._boundary.filter_jit import filter_jit as filter_jit
    from ._boundary.jit import jit as jit
    from ._boundary.pending import wait as wait
    from ._checks.api import raise_if as raise_if
    from ._checks.api import raise_if_grad as raise_if_grad
    from ._checks.collect import collect as collect
    from ._checks.predicates import nonfinite as nonfinite
    from ._checks.printing import debug_print as debug_print
    from ._frames.registry import exclusions as exclusions
    from ._frames.registry import hide_in_tracebacks as hide_in_tracebacks
    from ._frames.registry import register_exclusion as register_exclusion
    from ._frames.registry import show_in_tracebacks as show_in_tracebacks
    from ._frames.registry import unregister_exclusion as unregister_exclusion
    from ._hosts.hooks import install as install
    from ._hosts.hooks import uninstall as uninstall
    from ._hosts.ipython import load_ipython_extension as load_ipython_extension
    from ._hosts.ipython import unload_ipython_extension as unload_ipython_extension
    from ._hosts.logs import LogFormatter as LogFormatter
    from ._hosts.printing import format_exception as format_exception
    from ._hosts.printing import print_exception as print_exception
    from ._jaxprs.compare import compare_jaxprs as compare_jaxprs
    from ._jaxprs.size import JaxprSize as JaxprSize
    from ._jaxprs.size import jaxpr_size as jaxpr_size
    from ._origin.explain import explain as explain
    from ._render.summary import TreeSummary as TreeSummary
    from ._render.summary import summarize as summarize
    from ._render.summary import summarize_vars as summarize_vars
    from ._report.errors import CheckError as CheckError
    from ._report.errors import CheckWarning as CheckWarning
    from ._report.origin import Origin as Origin
    from ._report.report import Report as Report

# Names load on first use, so that importing tracefilter imports neither JAX nor rich.
_HOMES = {
    "CheckError": "_report.errors",
    "CheckWarning": "_report.errors",
    "JaxprSize": "_jaxprs.size",
    "LogFormatter": "_hosts.logs",
    "Origin": "_report.origin",
    "Report": "_report.report",
    "TreeSummary": "_render.summary",
    "api_boundary": "_boundary.api_boundary",
    "collect": "_checks.collect",
    "compare_jaxprs": "_jaxprs.compare",
    "debug_print": "_checks.printing",
    "exclusions": "_frames.registry",
    "explain": "_origin.explain",
    "filter_jit": "_boundary.filter_jit",
    "format_exception": "_hosts.printing",
    "hide_in_tracebacks": "_frames.registry",
    "install": "_hosts.hooks",
    "jaxpr_size": "_jaxprs.size",
    "jit": "_boundary.jit",
    "load_ipython_extension": "_hosts.ipython",
    "nonfinite": "_checks.predicates",
    "print_exception": "_hosts.printing",
    "raise_if": "_checks.api",
    "raise_if_grad": "_checks.api",
    "register_exclusion": "_frames.registry",
    "show_in_tracebacks": "_frames.registry",
    "summarize": "_render.summary",
    "summarize_vars": "_render.summary",
    "uninstall": "_hosts.hooks",
    "unload_ipython_extension": "_hosts.ipython",
    "unregister_exclusion": "_frames.registry",
    "wait": "_boundary.pending",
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
