"""Scores, plots and summaries of multipole models and predictions."""
