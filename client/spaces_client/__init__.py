"""The reading side of a space: manifests, the planner, the routes and RemoteTensor."""
