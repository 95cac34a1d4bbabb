"""The HTTP routes for jobs and uploads."""
