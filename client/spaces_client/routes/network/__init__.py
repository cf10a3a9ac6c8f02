"""The routes on which the holder sends the bytes: `stream` and `grpc`."""
