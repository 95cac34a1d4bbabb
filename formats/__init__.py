"""Plain data: the value and scale tables, schemes, block geometry and errors."""
