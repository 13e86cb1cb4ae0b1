"""Argument parsing and printing. The work is in `tasks` and `convert`."""
