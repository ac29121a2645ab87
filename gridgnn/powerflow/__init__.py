"""Newton's method for many scenarios at once, within generators' limits."""
