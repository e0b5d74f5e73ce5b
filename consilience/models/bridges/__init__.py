"""A fitted model in torch, Pyro and ONNX. Each library is imported only when it is needed."""
