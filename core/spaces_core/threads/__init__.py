"""What a call runs on: its deadline, its threads and its future."""
