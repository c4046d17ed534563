"""The MMFF94 force field (Halgren, J. Comput. Chem. 17, 490) in OpenMM, with RDKit's parameters."""
