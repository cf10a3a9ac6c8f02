"""How the ranks that make one call together come to agree."""
