"""The closing summary and the HTML page."""
