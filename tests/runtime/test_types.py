from support import ROOT, run_python

PROGRAM = """
from typing import assert_type

import tracefilter


class Model:
    @tracefilter.jit
    def scale(self, x: int) -> float:
        return x / 2

    @tracefilter.filter_jit(donate="all")
    def name(self, x: int) -> str:
        return str(x)

    @staticmethod
    @tracefilter.jit
    def add(x: int, y: int) -> int:
        return x + y

    @classmethod
    @tracefilter.filter_jit
    def double(cls, x: int) -> int:
        return 2 * x


assert_type(Model().scale(1), float)
assert_type(Model.scale(Model(), 1), float)
assert_type(Model().name(1), str)
Model().add(1, 2), Model.add(1, 2), Model.double(1), Model().double(1)
Model().scale("one")  # type: ignore[arg-type]
Model().name()  # type: ignore[call-arg]
"""


def test_jitted_methods_keep_their_types(tmp_path):
    """Under `--strict` an ignore that is not needed is an error, so both mistakes are found."""
    (tmp_path / "program.py").write_text(PROGRAM)
    result = run_python("-m", "mypy", "--follow-imports=silent", tmp_path / "program.py", cwd=ROOT)
    assert result.returncode == 0, result.stdout
