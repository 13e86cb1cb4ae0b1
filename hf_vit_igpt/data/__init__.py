"""From a folder, file or Hub id to datasets, and from their rows to augmented images."""
