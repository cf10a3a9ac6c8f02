"""Readers that pass on to each other what they receive."""
