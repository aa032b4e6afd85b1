"""Drives the console in Chromium, against the real binary. Run it with `tools/test console`."""
