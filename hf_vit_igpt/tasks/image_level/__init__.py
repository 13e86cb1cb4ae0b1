"""What the tasks with one prediction for each image share: a linear `classifier` on a backbone's pooled features."""
