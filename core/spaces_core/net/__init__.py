"""Addresses, sockets and NIXL."""
