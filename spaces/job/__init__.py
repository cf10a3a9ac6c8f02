"""Processes in a job: how they start, join a space, connect from outside, and exit."""
