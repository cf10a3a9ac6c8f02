"""How a process joins a space, connects to one from outside, and leaves it."""
