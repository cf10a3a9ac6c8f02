"""Processes and their launchers: finding the job, starting ranks, and exiting."""
