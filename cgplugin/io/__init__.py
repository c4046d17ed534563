"""Readers and writers of topologies, trajectories and molecule libraries, in Å and eV."""
