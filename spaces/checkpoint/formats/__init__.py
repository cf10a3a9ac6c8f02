"""The writers and readers of each file format."""
