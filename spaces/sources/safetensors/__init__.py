"""Reads safetensors files, and the Hugging Face folders that hold them."""
