"""Background execution: the scheduler, worker processes and retention."""
