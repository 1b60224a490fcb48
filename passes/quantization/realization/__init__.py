"""From simulated quantization to integer operators."""
