"""The mechanism and the model behind `edgemp demo`."""

from pathlib import Path

SHIPPED_MODEL = Path(__file__).with_name("pendulum.onnx")
"""This is an export of what `training.train` gives, so that the demo also runs without PyTorch."""
