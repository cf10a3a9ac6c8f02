"""The nixl route: one-sided reads over RDMA."""
