"""Reading the data once, and what is kept of it."""
