import torch
from torch import nn

import edgemp

model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))  # your trained model
rows = torch.randn(100, 4)  # and some of its typical inputs

bundle = edgemp.freeze(model, rows, name="policy")
bundle.save("policy.emp")
mean, variance = edgemp.compile(bundle)(rows[0])
print("mean", mean, "std", variance**0.5)
print("wrote", edgemp.emit_c(bundle, "."))
