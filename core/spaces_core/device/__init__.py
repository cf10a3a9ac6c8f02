"""GPU memory: copies, their order with the job's kernels, and the CUDA driver."""
