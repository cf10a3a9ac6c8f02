"""Checkpoints in host memory, which outlive the job. `buffers.py` says why they are safe."""
