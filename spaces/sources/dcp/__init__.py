"""Reads the format of torch.distributed.checkpoint."""
