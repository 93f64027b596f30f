"""The only importer of `jax._src` and `jaxlib`. Version differences end here."""
