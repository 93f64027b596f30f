"""All that tracefilter knows about JAX's internals, and about how its versions differ."""
