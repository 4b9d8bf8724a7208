"""Each route parses, calls one function and returns."""
