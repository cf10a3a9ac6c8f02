"""The operating system and torch's memory: system calls, buffers, devices and settings."""
