"""The quantmill command."""
