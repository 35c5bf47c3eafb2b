"""Tensors in, tensors out: inherit, select, solve, refine."""
