"""The graphkiln command."""

import os
import signal
import sys

from graphkiln import _chat, _core, _hub, _text


def main() -> int:
    if sys.argv[1:2] == ["serve"]:
        from graphkiln._serve import server

        server.main(sys.argv[2:])
    # The driver never returns to Python, where these handlers would run.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    _core.set_tokenizer(_text.encode, _chat.encode_message, _text.continuation)
    return _core.run_driver([os.fsencode(word) for word in sys.argv[1:]], _hub.fetch)


if __name__ == "__main__":
    sys.exit(main())
