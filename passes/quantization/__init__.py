"""Annotate, calibrate and realize. The files here are shared by those phases' folders.

This one imports nothing, so that running a model does not load the quantizer.
"""
