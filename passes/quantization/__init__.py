"""Annotate, calibrate and realize. The files here are shared by those phases' folders."""

from relayq.passes.quantization.annotation.annotate import Annotate
from relayq.passes.quantization.calibration.calibrate import Calibrate
from relayq.passes.quantization.realization.realize import Realize

__all__ = ["Annotate", "Calibrate", "Realize"]
