"""The parts of `quantize`: balance the layers, round them, and measure the result."""
