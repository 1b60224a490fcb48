"""What quantization records among a module's attributes. Saved files hold these names."""

# The module attributes that say why layers are float, and how large the calibration data was.
REASONS = "float_layers"
SIZES = "calibrated_sizes"
NO_WEIGHTS = "It multiplies two tensors that are both computed at run time."
# Each `source_units.Gain`. The rescaled form of a tensor has its name and `RESCALED`.
GAINS, RESCALED = "input_gains", "~rescaled"
# Not in modules, but in exported files and in some saved ones: see `with_source_scales`.
SOURCE_SCALES = "source_scales"
# Pairs of names: a tensor that exists only as the sum inside a requantize, and that requantize.
INNER_SUMS = "inner_sums"
# The module attribute with the name, scale and zero point of each integer input and output.
BORDER = "border"
