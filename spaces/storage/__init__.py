"""Where a checkpoint's files are kept."""
