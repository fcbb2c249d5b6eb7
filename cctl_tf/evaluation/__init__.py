"""Metrics, intervals and calibration, on arrays of scores."""
