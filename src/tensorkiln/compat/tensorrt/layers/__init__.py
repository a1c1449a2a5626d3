"""The layers of a network. Each writes itself as ONNX nodes, from which its shapes are known too."""
