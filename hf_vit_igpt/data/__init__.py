"""From a folder, file or Hub id to data sets, and from their rows to augmented pictures."""
