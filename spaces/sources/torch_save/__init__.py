"""Reads the files of `torch.save` by range, in its zip format and in its older one."""
