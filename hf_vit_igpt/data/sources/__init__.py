"""Where data comes from: a folder, a zip, shards, the Hub, or the built-in digits."""
