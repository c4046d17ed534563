"""The measurements of `make bench`. Each function runs in a process of its own."""
