"""Saves and loads training state as torch.distributed.checkpoint files."""
