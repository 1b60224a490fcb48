"""The methods of `calibrate_mode="auto"` that change weights."""
