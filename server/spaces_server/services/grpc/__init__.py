"""The gRPC port: manifests, pins and the reads that always work."""
