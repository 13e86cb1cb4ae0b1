"""Images from plain arrays. Nothing here writes a file."""
