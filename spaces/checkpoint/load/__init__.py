"""How a load matches a state with what was saved, and fills it."""
