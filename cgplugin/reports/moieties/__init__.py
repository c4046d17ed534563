"""Statistics, tables and plots of the moieties in a library of molecules."""
