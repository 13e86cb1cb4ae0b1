"""Importing this module loads PyTorch and transformers, with the garbage collector paused.

They create about a million objects that live until the exit, which the collector would search again and again.
"""

import gc

_was_enabled = gc.isenabled()
gc.disable()
try:
    from . import threads  # noqa: F401  (first, as it loads PyTorch)
    from .models import auto  # noqa: F401
finally:
    if not gc.get_freeze_count():  # or this would thaw what the caller has frozen
        # The two calls move every object to the oldest generation, without the searches that it would take otherwise.
        gc.freeze()
        gc.unfreeze()
    if _was_enabled:
        gc.enable()
