"""A model as names and shapes, from a config or a table."""
