"""The numbers that steer the search. Work is in the units of `costs`: no clock is read."""

# Below this, classifiers begin to change their answers.
DEFAULT_DB = 25.0
# A result below this gets a warning. It is also the goal where the options ask for a coarse model.
RUINED_DB = 15.0
# A divergence of half a nat. A language model of 4 bits gets the warning only below this.
RUINED_TEXT_DB = 6.0
# Where the weights will have 4 bits, all else gets a quarter of the noise that would be ruin.
BESIDE_INT4_DB = 6.0
# What 4-bit weights may take on average, with their scales and the layers that keep 8.
PACKED_BITS = 4.5
# The search stops at the first recipe that passes, which favours one that was lucky.
MARGIN_DB = 1.0
# float32 has 24 bits, so two results that happen to be equal prove no more than this.
FLOAT32_DB = 144.0
# Outputs move by this much when a layer's rounding merely falls another way.
CHANCE_DB = 1.0
# With this much to spare, a method that takes time to fit, or to run, is not worth trying.
AMPLE_DB = 9.0
# A column or a sample may be this much worse than the goal for the whole.
PART_DB = 3.0
# A mean of more deviations than this is an offset, as in kelvins, and is no part of the signal.
OFFSET_DEVIATIONS = 20.0
# A smaller mean is, as that of a classifier's logits. But it may hide only this much noise.
MEAN_DB = 11.0
# Noises are taken not to add up where the whole has this much more than its parts.
SURPRISE_DB = 6.0

# A sample whose largest value is this many times that of all the others is taken to be corrupt.
CORRUPT_RATIO = 16.0
# Held-out samples count as seen by the ranges if they are at least this share of the data.
TELLING_SHARE = 0.1
# With fewer samples, or fewer values in a tensor, clipping fresh data can outweigh rounding it.
SCANT_SAMPLES, SCANT_VALUES = 32, 1 << 14
# Less of the multiply-adds in integers than this, for accuracy's sake, gets a warning.
LEAST_INTEGER_SHARE = 0.9

# What one check of a whole model may spend, and all the checks of one search. A core does about
# 5e10 in a second.
CHECK_WORK, SEARCH_WORK = 2.5e11, 3e12
FEWEST_CHECKS, MOST_CHECKS = 4, 24
# What measuring all the layers alone may spend, and the samples that are enough for one.
SENSITIVITY_WORK = 2.5e12
FEWEST_SENSITIVITY_SAMPLES, MOST_SENSITIVITY_SAMPLES = 2, 16
# Layers are measured alone up to this number, and in runs of neighbours beyond it.
MOST_UNITS = 128
