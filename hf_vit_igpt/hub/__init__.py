"""Loading a model by name, model cards, and uploads."""
