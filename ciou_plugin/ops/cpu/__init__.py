"""Numba kernels. Each runs on the calling thread with the GIL released, so torch's threads and `fork` are undisturbed."""
