"""From a trained model to a bundle.

`sources` opens the model. A front end, for PyTorch or ONNX, walks through one call of it, and its converters report
each operation to the `builder`. There `wiring` follows every number from the input, `noise` follows the model's own
draws, and `spellings` recognises layers that are written out. `freezing` then settles the dropout sites, adds
the scalers and checks the network against the model.
"""

from edgemp.importers.freezing import freeze

__all__ = ["freeze"]
