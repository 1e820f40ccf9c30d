"""An ONNX policy without dropout, and rows for it."""

import numpy as np
import onnx.parser
from onnx import numpy_helper

from tests.trust import bundles

ROWS = bundles.rows(300)
POLICY = """<ir_version: 9, opset_import: ["": 18]>
policy (float[N, 3] x) => (float[N, 2] y)
<float[3, 2] a = {0.3, -0.7, 1.1, 0.2, -0.4, 0.9}, float[2, 2] b = {1.3, 0.1, -0.6, 0.8}>
{ h = MatMul(x, a) \n r = Relu(h) \n y = MatMul(r, b) }"""


def write_policy(folder):
    model = onnx.parser.parse_model(POLICY)
    for tensor in model.graph.initializer:  # Only raw data can be moved to a file of its own.
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor), tensor.name))
    onnx.save(model, folder / "policy.onnx")
    np.save(folder / "x.npy", ROWS)
