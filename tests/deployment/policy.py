"""An ONNX policy without dropout, and rows for it."""

import numpy as np
import onnx.parser

from tests.trust import bundles

ROWS = bundles.rows(300)
POLICY = """<ir_version: 9, opset_import: ["": 18]>
policy (float[N, 3] x) => (float[N, 2] y)
<float[3, 2] a = {0.3, -0.7, 1.1, 0.2, -0.4, 0.9}, float[2, 2] b = {1.3, 0.1, -0.6, 0.8}>
{ h = MatMul(x, a) \n r = Relu(h) \n y = MatMul(r, b) }"""


def write_policy(folder):
    onnx.save(onnx.parser.parse_model(POLICY), folder / "policy.onnx")
    np.save(folder / "x.npy", ROWS)
