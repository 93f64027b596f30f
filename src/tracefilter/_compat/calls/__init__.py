"""What happens around a compiled call: its dispatch, its caches and its donated arrays."""
