"""Matches the tensors of a target with the names that a source has."""
