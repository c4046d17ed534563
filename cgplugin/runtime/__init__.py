"""Services that jobs share: output files, progress, memory limits, devices and worker processes."""
