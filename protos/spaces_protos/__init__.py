"""What the server and the client share: the protocol, geometry, errors and raw memory access."""
