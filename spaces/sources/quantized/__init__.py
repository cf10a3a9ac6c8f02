"""Reads fp8 and MXFP4 weights together with their scales, as weights of higher precision."""
