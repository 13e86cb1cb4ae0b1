"""What travels with a checkpoint. The folder is flat, as the Hub's remote-code loader follows only sibling files."""
