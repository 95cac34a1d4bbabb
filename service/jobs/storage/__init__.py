"""The data directory: the job store, uploads, Hub downloads, outputs, the quota and the path policy."""
