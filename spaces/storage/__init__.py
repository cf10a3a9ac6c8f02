"""Where a checkpoint's files are kept: a folder of a file system, or of an object store."""
