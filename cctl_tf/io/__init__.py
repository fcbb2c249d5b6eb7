"""Files and frames to checked cells, and back."""
