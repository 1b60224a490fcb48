"""The front end for graphs that are built by hand, with Relay's constructors."""
