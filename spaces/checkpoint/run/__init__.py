"""The folder of a run: which steps it holds, and which are saved, deleted and restored."""
