"""Proofs that the first axis of a function's inputs is a batch, and the calls that they allow.

A first axis may as well be time, or a picture's height. So nothing is split along it, or run a
sample at a time, without a proof from the graph.
"""

from relayq.passes.batching.batch import Batch, batch_symbol, find_batch
from relayq.passes.batching.signature import BatchSignature, require_samples

__all__ = ["Batch", "BatchSignature", "batch_symbol", "find_batch", "require_samples"]
