"""The format of safetensors files."""
