"""What the plug-ins for inference engines share.

An engine supplies a `Driver` for the calling process, and a `Model` for each of its workers.
`Calls` makes `update`, `follow` and `verify` of the first, and `Worker` answers them with the
second.
"""
