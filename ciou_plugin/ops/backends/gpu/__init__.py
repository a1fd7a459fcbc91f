"""Triton kernels for float32 tensors."""
