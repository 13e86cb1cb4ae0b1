"""What a user calls. The command line is a thin layer over these functions."""
