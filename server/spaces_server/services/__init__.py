"""The ports and sockets on which a rank serves its store."""
