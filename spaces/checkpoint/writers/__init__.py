"""Writes each checkpoint format."""
