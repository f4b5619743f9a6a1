"""The gateway in an image, which has no aitune-triton: `python -m gateway --url HOST:PORT`."""

import argparse
import signal
import sys

from . import DEFAULT_MAX_BODY_MIB, DEFAULT_PORT
from .running import CannotStartError, Gateway


def main() -> str | int:
    parser = argparse.ArgumentParser(prog="gateway")
    parser.add_argument("--url", required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--api-port", type=int, default=DEFAULT_PORT)
    parser.add_argument("--max-body-size", type=int, default=DEFAULT_MAX_BODY_MIB)
    flags = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        gateway = Gateway(flags.url, flags.host, flags.api_port, flags.max_body_size)
    except CannotStartError as error:
        return str(error)
    return 0 if gateway.run_until_interrupted() else "The gateway has failed."


if __name__ == "__main__":
    sys.exit(main())
