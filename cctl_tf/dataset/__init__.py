"""From staged logs to splits and records, and back as batches."""
