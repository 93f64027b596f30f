import pytest
from origin.planted import PLANTED
from support import failure, line_of

import tracefilter
from tracefilter import nonfinite, raise_if


def checked(fn):
    return tracefilter.filter_jit(lambda *args: raise_if(fn(*args), nonfinite))


@pytest.mark.parametrize("way", ["explain", "filter_jit"])
@pytest.mark.parametrize("name", PLANTED)
def test_the_line_is_named(name, way):
    """The origin is the planted line, whether a check failed or only the output is bad."""
    program, expected = PLANTED[name]
    fn, args = program(bug=True)
    if way == "explain":
        origin = tracefilter.explain(fn)(*args)
    else:
        report = failure(checked(fn), *args).report
        origin = report.origin
        assert origin is not None, report
        assert str(origin) in str(report)
    assert (origin.filename, origin.lineno) == (
        program.__code__.co_filename,
        line_of(program, "# bug"),
    ), origin
    says = expected.get("says", [])
    for text in [says] if isinstance(says, str) else says:
        assert text.replace("y[1]", "y[1]" if way == "explain" else "args[2][1]") in str(origin)
    for attribute in expected.keys() - {"says", *(["argument"] if way != "explain" else [])}:
        assert getattr(origin, attribute) == expected[attribute], origin


@pytest.mark.parametrize("name", PLANTED)
def test_the_clean_twin_passes(name):
    """Decoys alone have no origin."""
    fn, args = PLANTED[name][0](bug=False)
    assert tracefilter.explain(fn)(*args) is None
