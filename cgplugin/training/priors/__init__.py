"""Fitting of the tabulated prior terms to a data set."""
