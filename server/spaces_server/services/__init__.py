"""The two ports on which a rank serves its store: gRPC and the stream route."""
