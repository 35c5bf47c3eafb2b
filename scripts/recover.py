"""The entry for `accelerate launch`. It takes the arguments of `python -m ffn_surgery recover`."""

import sys

from ffn_surgery.cli import main

if __name__ == "__main__":
    sys.exit(main(["recover", *sys.argv[1:]]))
