"""VisionTrainer, with its arguments and callbacks."""
