"""What travels with a checkpoint. The folder is flat because the Hub's remote-code loader follows sibling files only."""
