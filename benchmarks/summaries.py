"""The time to summarize and print arrays, beside lovely-jax and treescope, and to count a jaxpr."""

import statistics
import tracemalloc

import jax
import lovely_jax
import numpy as np
from timing import interleaved, once, print_table, ratio
from treescope.external.jax_support import summarization_threshold, summarize_array_data

import tracefilter


def workloads():
    normal = np.random.default_rng(0).standard_normal
    big = normal(16_000_000, np.float32)
    yield "16M floats", [big]
    yield "16M floats, 1% NaN", [np.where(big > 2.33, np.float32("nan"), big)]
    yield "1,000 leaves of 8 x 8", [normal((8, 8), np.float32) for _ in range(1000)]


def candidates(arrays):
    """Each computes the statistics of every leaf, and makes text. Ours is capped at a screenful."""
    return {
        "tracefilter": lambda: str(tracefilter.summarize(arrays)),
        "lovely-jax": lambda: [str(lovely_jax.lovely(x)) for x in arrays],
        # Only its statistics: treescope's full rendering costs more.
        "treescope": lambda: [summarize_array_data(x) for x in arrays],
    }


def peak_memory(fn):
    """MiB that Python and NumPy allocate at the height of a call."""
    tracemalloc.start()
    fn()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def summaries():
    summarization_threshold.set_globally({"default": None})  # or it skips large arrays
    rows = []
    for name, arrays in workloads():
        fns = candidates(jax.device_put(arrays))
        samples = interleaved(fns, rounds=11)
        times = [statistics.median(sample) * 1000 for sample in samples.values()]
        ratios = [ratio(samples, other, "tracefilter") for other in ("lovely-jax", "treescope")]
        rows.append([name, *times, *ratios, peak_memory(fns["tracefilter"])])
    header = ["Workload", "tracefilter, ms", "lovely-jax, ms", "treescope, ms"]
    header += ["Speed-up over lovely-jax", "Speed-up over treescope", "Our peak, MiB"]
    print_table("summarize", header, rows)


def sizes():
    x = np.ones(3, np.float32)
    chain = jax.jit(jax.lax.sin)
    for _ in range(30):
        chain = jax.jit(lambda x, inner=chain: inner(inner(x)))
    found = []
    seconds = once(lambda: found.append(tracefilter.jaxpr_size(chain, x)))
    row = ["30 jits that each call the last twice", f"{found[0].equations:,}", seconds * 1000]
    print_table("jaxpr_size", ["Workload", "Equations", "ms, with tracing"], [row])


if __name__ == "__main__":
    summaries()
    sizes()
