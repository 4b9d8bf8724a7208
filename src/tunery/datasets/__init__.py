"""Reading and checking rows."""
