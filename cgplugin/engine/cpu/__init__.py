"""The CPU backend: Numba kernels that compute the energy of `cgplugin.cg.model` and its forces."""
