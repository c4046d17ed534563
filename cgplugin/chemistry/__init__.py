"""Small-molecule parsing, element and bond perception, and conformer generation."""
