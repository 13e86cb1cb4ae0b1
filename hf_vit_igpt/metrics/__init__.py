"""`evaluate.Metric` classes. Each is fed batch by batch, keeps a few numbers per image, and fetches nothing."""
