"""Saves the tensors of a space as torch.distributed.checkpoint files."""
