"""The command: it chooses how to run the application, and gives the exit status."""

import logging
import os
import sys
from argparse import Namespace
from typing import NoReturn

from graphkiln._core import InputError
from graphkiln._extras import require
from graphkiln._ray import kept_local
from graphkiln._serve.settings import parse


def run(settings: Namespace) -> None:
    require("graphkiln._serve.application", "serve")
    if not settings.is_on_loopback and not settings.key_digest:
        message = "Anyone who can reach %s may use the server: --api-key-file guards it"
        logging.getLogger("graphkiln").warning(message, settings.host)
    if not settings.on_ray:
        require("graphkiln._serve.standalone", "serve").run(settings)
        return
    if not settings.ray:
        with kept_local():  # Ray reads its settings as it is imported.
            require("ray", "serve,ray")
    require("graphkiln._serve.cluster", "serve,ray").run(settings)


def main(words: list[str]) -> NoReturn:
    status = 0
    try:
        run(parse(words))
    except (InputError, ImportError, OSError, RuntimeError) as error:
        print(f"graphkiln: {error}", file=sys.stderr)
        status = 2 if isinstance(error, InputError | ImportError) else 3
    sys.stdout.flush()
    # Threads may still be inside the engine, which Python's own exit would wait for or break.
    os._exit(status)
