"""One JSON line says which check failed, with which values, where and why."""

import json
import pickle
from typing import NamedTuple

import jax
import jax.numpy as jnp
import pytest
from support import WAYS, failure, line_of

import tracefilter
from tracefilter import collect, nonfinite, raise_if


class Pair(NamedTuple):
    left: object
    right: object


def check(x, fmt):
    values = {"step": jnp.int32(7), "row": x.astype("bfloat16"), "large": jnp.ones(5000)}
    values |= {"run": "a", "more": {"record": [Pair(x[0], len)]}, "key": jax.random.key(0)}
    return raise_if(jnp.log(x), nonfinite, fmt, values=values, name="logs")


@pytest.mark.parametrize("fmt", [None, "unused", lambda tree, **values: "called"])
@pytest.mark.parametrize("way", WAYS)
def test_fields(way, fmt):
    def outer(x):
        return check(x, fmt)

    report = failure(WAYS[way](outer), jnp.array([jnp.inf, -1.0])).report
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert data == pickle.loads(pickle.dumps(report)).to_dict()
    assert (data["name"], data["shard"], data["process"]) == ("logs", {}, 0)
    large = data["values"].pop("large")
    assert (large["shape"], large["mean"], report.values["large"].shape) == ([5000], 1, (5000,))
    more = {"record": [{".left": "inf", ".right": str(len)}]}
    expected = {"step": 7, "row": ["inf", -1], "run": "a", "more": more, "key": "key<fry>[]"}
    assert data["values"] == expected
    last = {"filename": __file__, "lineno": line_of(check, "raise_if"), "name": "check"}
    assert data["frames"][-1] == last
    assert (report.frames[0].name, report.frames[-2].name) == ("test_fields", "outer")
    if way in ("eager", "collect"):
        assert "tracefilter.explain" in data["no_origin"]
    else:
        assert data["origin"] and data["no_origin"] is None


def test_the_frames_of_a_call_that_did_not_wait():
    def start():
        tracefilter.jit(lambda x: raise_if(x, x < 0) > 0, wait=False)(-1)

    start()
    names = [frame.name for frame in failure(tracefilter.wait).report.frames]
    assert names == ["test_the_frames_of_a_call_that_did_not_wait", "start", "<lambda>"]


def test_the_report_of_an_outcome():
    """It gives no warnings, and is the report that `throw` raises."""

    @collect
    def fn(x):
        return raise_if(raise_if(x, x < 5, on_error="warn"), x < 0, "got {value}")

    assert fn(1)[1].report() is None
    outcome = jax.vmap(fn)(jnp.array([9, -2]))[1]
    report = outcome.report()
    assert (report.message, report.batch_index) == ("got -2", (1,))
    with pytest.warns(tracefilter.CheckWarning):
        assert failure(outcome.throw).report == report
    with pytest.raises(TypeError, match=r"report\(\) needs values"):
        jax.jit(lambda x: fn(x)[1].report())(1)
