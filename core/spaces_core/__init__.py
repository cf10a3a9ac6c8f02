"""What every other package builds on: errors, limits, geometry and the manifest's records."""
