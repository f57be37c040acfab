from graphkiln.onnxruntime import *  # noqa: F403
