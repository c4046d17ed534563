"""The steps from a molecule to a tested force field, on files."""
