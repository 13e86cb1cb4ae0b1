"""Argument parsing and printing. The work is in `api`."""
