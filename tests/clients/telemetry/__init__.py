"""Export by OTLP, the alert rules and the dashboard. `tools/test telemetry` runs these."""
