"""The model that training, scoring and the export share, and where each feature goes in it."""
