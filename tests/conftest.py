import pytest

import tracefilter


@pytest.fixture
def registry():
    """An empty registry with hiding on, put back as it was afterwards."""
    before = tracefilter.exclusions()
    with tracefilter.show_in_tracebacks():
        for path in before:
            tracefilter.unregister_exclusion(path)
        tracefilter.hide_in_tracebacks(__file__)
        tracefilter.unregister_exclusion(__file__)
        yield
        for path in tracefilter.exclusions():
            tracefilter.unregister_exclusion(path)
        for path in before:
            tracefilter.register_exclusion(path)
