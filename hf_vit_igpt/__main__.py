"""The program, for both `hf-vit-igpt` and `python -m hf_vit_igpt`."""

import gc
import sys


def run() -> int:
    # As in `preloading`. A command owns its process, so it also spares these objects the last search, at the exit.
    gc.disable()
    from .cli.main import main

    gc.freeze()
    gc.enable()
    return main()


if __name__ == "__main__":
    sys.exit(run())
