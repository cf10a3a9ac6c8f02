"""What one rank holds, apart from the network: its pieces, its version and its pins."""
