"""From a trained model to a bundle.

`sources` opens the model. A front end, for PyTorch or ONNX, walks through one call of it and reports each operation
to the `builder`, whose `wiring` follows every number from the input. `freezing` then settles the dropout sites, adds
the scalers and checks the network against the model.
"""

from edgemp.importers.freezing import freeze

__all__ = ["freeze"]
