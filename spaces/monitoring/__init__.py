"""What the ranks and the readers of a space are doing, for people and for Prometheus."""
