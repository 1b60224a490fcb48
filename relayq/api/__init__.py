"""The calls that users make, which join the layers below. `relayq` gives them their names."""
