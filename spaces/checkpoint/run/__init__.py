"""The folder of a run: which steps it holds, which may be added, and which go."""
