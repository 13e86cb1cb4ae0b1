"""What the layouts of a folder are built from: its files, tables and split lists, and the choice of a layout."""
