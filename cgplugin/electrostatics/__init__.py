"""Force-field terms from predicted multipoles: energies, local frames and point charges."""
