"""HTTP infrastructure that all routes share: authentication, errors, limits, logs and metrics."""
