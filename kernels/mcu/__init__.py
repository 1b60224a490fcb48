"""Kernels for microcontrollers. Every size is a constant, and each step has code of its own."""
