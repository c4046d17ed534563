"""Compare ensembles with their references, and report the results as text, plots and HTML."""
