"""The package version, which files record as part of their provenance."""

__version__ = "0.3.0"
