"""All that runs a model in order to decide something: profiling, the methods' fits, and the search.

This file imports nothing, so that running a model does not load the quantizer.
"""
