"""The published PIL-Net architecture, which serves as a baseline."""
