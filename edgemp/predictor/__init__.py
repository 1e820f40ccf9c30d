"""Predict with a bundle from Python."""

from edgemp.predictor.calls import Predictor, compile

__all__ = ["Predictor", "compile"]
