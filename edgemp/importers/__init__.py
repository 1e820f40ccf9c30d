"""Turn a trained model into a bundle. `freezing` runs these stages in order:

1. `sources` opens the model with a front end, `torch/` or `onnx/`, which walks through one call of it.
2. `building/` turns each operation that the front end reports into nodes, and settles the dropout sites.
3. `finishing/` joins an ensemble's members, adds the scalers, and checks the network against the model.
"""

from edgemp.importers.freezing import freeze

__all__ = ["freeze"]
