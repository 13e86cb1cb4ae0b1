"""Other libraries' weights as our models. None of those libraries' model code is run."""
