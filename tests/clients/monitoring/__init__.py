"""Checks /metrics with promtool. Run it with `tools/test monitoring`."""
