"""How the ranks of a save agree, write their parts and commit them."""
