"""The statistics of a complex array say that they are of its modulus."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import tracefilter

FIELD = -1j * np.arange(100, dtype=np.float32)


@pytest.mark.parametrize("array", [jnp.asarray, np.complex128])
def test_a_summary(array):
    summary = tracefilter.summarize({"field": array(FIELD), "real": jnp.arange(100.0)})
    for text in str(summary), summary._repr_html_():
        assert "modulus 0.0 .. 99.0" in text
        assert text.count("modulus") == 1
    assert "modulus 0.0 .. 99.0  mean 49.5" in str(summary.leaves[0])


def test_values_that_are_shown_whole_are_not_moduli():
    assert "modulus" not in str(tracefilter.summarize(FIELD[:3]))


def test_a_report():
    checked = jax.jit(lambda x: tracefilter.raise_if(x, tracefilter.nonfinite))
    with pytest.raises(tracefilter.CheckError) as caught:
        checked({"field": jnp.asarray(FIELD).at[5].set(np.nan)})
    assert "modulus 0.0 .. 99.0" in str(caught.value)


def test_a_template():
    large = jnp.asarray(np.tile(FIELD, 50))
    with pytest.raises(tracefilter.CheckError) as caught:
        jax.jit(lambda x: tracefilter.raise_if(1.0, True, "got {x}", values={"x": x}))(large)
    assert caught.value.report.message.startswith("got c64[5000]  modulus 0.0 .. 99.0  mean 49.5")
