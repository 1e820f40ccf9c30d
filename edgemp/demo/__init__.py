"""The mechanism and the model behind `edgemp demo`."""

from pathlib import Path

SHIPPED_MODEL = Path(__file__).with_name("pendulum.onnx")
"""An export of what `training.train` gives, for a machine without PyTorch."""
