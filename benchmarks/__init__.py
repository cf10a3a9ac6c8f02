"""Measurements of this library beside its baselines. docs/performance.md has the results."""
