"""Turns torch's layouts into boxes. All use of torch's private layout API is in this package."""
