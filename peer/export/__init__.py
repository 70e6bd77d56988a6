"""A result as a file that predicts without BayGO: an ONNX graph, or a torch `state_dict`."""
