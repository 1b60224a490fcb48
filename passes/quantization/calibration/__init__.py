"""From a profile to scales, with checks of the result and searches that mend it."""
