"""Training and fine-tuning of multipole models."""
