"""Who holds what: the ranks' manifests, and the calls that keep them current."""
