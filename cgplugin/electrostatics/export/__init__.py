"""Writers of predicted multipoles and fitted charges, one per file format."""
