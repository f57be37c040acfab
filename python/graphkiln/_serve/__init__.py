"""graphkiln serve: one ASGI application for text and tensors, run alone or on Ray Serve."""
