"""The work of `inspect_data`: what a dataset holds and what is wrong with it, and the page that shows it."""
