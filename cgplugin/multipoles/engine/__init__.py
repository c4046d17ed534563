"""The equivariant network's operations on the CPU, without torch."""
