"""Building blocks of the Numba kernels: compilation, SIMD vectors, barriers and network layers."""
