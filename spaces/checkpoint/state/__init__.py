"""A training state as flat keys, and the part of it that one rank holds."""
