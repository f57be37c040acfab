from graphkiln.onnxruntime import *  # noqa: F403
from graphkiln.onnxruntime._errors import *  # noqa: F403
