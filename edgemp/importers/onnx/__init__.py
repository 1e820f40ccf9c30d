"""The ONNX front end: it walks the graph's nodes."""
