"""MoINN: learned environment types, and the moieties and beads that follow from them."""
