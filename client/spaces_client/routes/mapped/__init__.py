"""The mapped route: the reader maps the holder's memory, and copies out of it."""
