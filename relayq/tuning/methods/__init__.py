"""Fitting the methods that make rounded weights and inputs more accurate."""
