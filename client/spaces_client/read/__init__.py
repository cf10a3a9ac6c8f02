"""Carries out a read: schedules its copies, runs them, and retries until one version is in."""
