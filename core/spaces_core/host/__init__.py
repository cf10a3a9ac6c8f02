"""Host memory and processes: system calls, buffers and plain tensors."""
