"""Single operators and short chains, as real networks have them, for finding slow kernels.

`cases.txt` and `layers.txt` list the cases. A line calls a function of `chains`, which composes
`operators`. Each operator adds itself to a `Net` both as ONNX nodes and as a call of PyTorch.
"""
