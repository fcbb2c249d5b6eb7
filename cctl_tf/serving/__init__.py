"""Writing SavedModels, and scoring through them."""
