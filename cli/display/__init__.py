"""Terminal output: reports, tables and progress."""
