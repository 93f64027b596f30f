"""A program that does not fit in memory: its largest values, and the lines that make them.

The error may surface at a later line, so the program is found by the bytes that it asked for.
"""

import re

from .diagnosis import Case, Diagnosis, read_text

_REQUEST = re.compile(
    r"^[A-Z_]+: .*Out of memory.*?allocat\w+ (?P<count>[\d.]+) ?(?P<unit>bytes|B\b|[KMGT]iB)",
    re.DOTALL,
)
_UNITS = {"KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}


def diagnose(case: Case) -> Diagnosis | None:
    is_xlas = isinstance(case.exception, RuntimeError | ValueError)
    request = _REQUEST.search(read_text(case.exception)) if is_xlas else None
    if request is None:
        return None
    from .large_values import describe_program  # It imports JAX.

    asked = float(request["count"]) * _UNITS.get(request["unit"], 1)
    return Diagnosis(lines=describe_program(case, asked), silences_others=True)
