"""Layers, with Relay's names and argument names.

A weight made by `relayq.var(name)`, with no shape, takes the one that its layer implies.
"""

from relayq.frontend.relay.nn import *  # noqa: F403
from relayq.frontend.relay.nn import __all__ as __all__
