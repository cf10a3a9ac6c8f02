"""The wire protocol: the gRPC service, its codec and the stream route's frames."""
