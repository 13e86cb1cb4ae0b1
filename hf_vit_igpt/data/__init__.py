"""From a folder, file or Hub id to datasets, and from their rows to augmented images."""

import threading
from importlib import import_module

import huggingface_hub

# The garbage collector closes a half-read shard of the Hub, which takes the connection pool's lock. If it runs while
# the pool holds that lock, a stream hangs for ever. The client of huggingface_hub 2 has a re-entrant lock already.
if huggingface_hub.__version__.startswith("1."):
    vars(import_module("httpcore._sync.connection_pool"))["ThreadLock"] = threading.RLock
