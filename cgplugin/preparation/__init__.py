"""Construction and validation of all-atom OpenMM Systems."""
