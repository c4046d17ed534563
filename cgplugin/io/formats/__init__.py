"""Readers of other programs' trajectories. Each yields blocks of frames in Å and eV."""
