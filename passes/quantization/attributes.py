"""What quantization records among a module's attributes. Saved files hold these names."""

# Each layer's name, format, reason and methods. See `recipe.with_choices`.
RECIPE = "recipe"
# The largest value of each symbolic size in the calibration data.
SIZES = "calibrated_sizes"
# Each output's name, and its estimated SQNR in dB.
ACCURACY = "accuracy"
# The `bounds.Bounds` of each float input that static scales depend on.
BOUNDS = "input_bounds"
# Between `Annotate` and `Calibrate`: the options that the first was given.
OPTIONS = "options"
NO_WEIGHTS = "It multiplies two tensors that are both computed at run time."
# Each `source_units.Gain`. The rescaled form of a tensor has its name and `RESCALED`.
GAINS, RESCALED = "input_gains", "~rescaled"
# Not in modules, but in exported files: see `with_source_scales`.
SOURCE_SCALES = "source_scales"
# Pairs of names: a tensor that exists only as the sum inside a requantize, and that requantize.
INNER_SUMS = "inner_sums"
# The module attribute with the name, scale and zero point of each integer input and output.
BORDER = "border"
# The `Preparation` of each input that was calibrated on pictures.
PICTURES = "pictures"
