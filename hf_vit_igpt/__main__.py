"""The program, for both `hf-vit-igpt` and `python -m hf_vit_igpt`."""

import gc
import sys


def run() -> int:
    # Imports create a million objects that live until the exit. Searching them for garbage, again and again and once
    # more at the exit, would take a fifth of a short command's time.
    gc.disable()
    from .cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
