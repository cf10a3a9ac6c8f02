"""Where tensors are read from: a running space, a DCP folder or safetensors files."""
