"""Opens, lists and verifies a checkpoint's files. It needs no torch, so commands start quickly.

Each class here has a subclass that is a `Source`, and that reads the files into tensors.
"""
