"""Device probing, kernel self-checks and kernel selection."""
