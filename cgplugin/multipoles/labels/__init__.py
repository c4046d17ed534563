"""Reference multipoles: their records, their readers and their computation by DFT."""
