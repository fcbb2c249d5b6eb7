"""A model on disk: named arrays, and the checkpoints that are made of them."""
