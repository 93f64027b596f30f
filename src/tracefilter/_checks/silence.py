"""Evaluating a jaxpr without its checks, or without its prints too."""

from typing import Any

from .primitive import check_p, results_of
from .rewrite import Place, Result, Rewrite

PRINT = "tracefilter_print"


class Unchecked(Rewrite):
    """It has no state."""

    replaces = frozenset([check_p.name])
    in_backward = False

    def replace(self, at: Place, args: list[Any], state: None) -> Result:
        check = at.eqn.params.get("check")
        return [] if check is None else results_of(check, args), None


class Silence(Unchecked):
    replaces = Unchecked.replaces | {PRINT, "debug_callback", "debug_print"}
