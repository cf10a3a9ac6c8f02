"""Reads pickles from files that others may have written, and runs none of their code."""
