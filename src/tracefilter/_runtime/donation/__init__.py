"""Handing donated arguments back when a check fails."""
