"""Numba kernels. Each runs on the calling thread, without the GIL, and so leaves torch's threads and `fork` alone."""
