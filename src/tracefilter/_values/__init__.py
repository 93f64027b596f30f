"""Leaf summaries, on the host and on the device, and values as text."""
