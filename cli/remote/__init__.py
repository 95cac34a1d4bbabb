"""The client of a quantmill service."""
