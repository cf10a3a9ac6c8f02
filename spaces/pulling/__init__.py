"""Reads of many tensors at one version: pulls and comparisons."""
