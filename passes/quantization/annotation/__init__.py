"""Which tensors and layers become integer, and the fake quantizers that say so."""
