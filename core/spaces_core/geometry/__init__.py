"""Boxes, strides and the arrays that describe them. Pure, with no I/O."""
