"""Triton kernels. Each does in one pass over memory what its plain twin does in several."""
