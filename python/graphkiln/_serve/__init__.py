"""graphkiln serve: the Open Inference Protocol over HTTP, on Ray Serve."""
