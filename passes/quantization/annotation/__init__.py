"""Which tensors and layers become integer, and the markers that say so."""
