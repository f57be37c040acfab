COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
def is_decoder(*a): return False
