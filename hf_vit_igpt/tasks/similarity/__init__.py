"""Similarity search: the images of a gallery whose embeddings are nearest to a query's. Any model can do it."""
