"""Logs to splits, vocabularies, histories, statistics and TFRecords."""
