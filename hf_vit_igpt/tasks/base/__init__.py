"""What every task is built from: its interface, and the loading, feature extraction and scoring that all share."""
