"""Sending a checkpoint from the main process to hosts that do not share its file system."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from accelerate.utils import gather_object

from ..distributed import broadcast_from_main, global_rank, is_main_process, local_rank, world_size
from ..models.remote_code import read_json
from ..outputs.files import explain_write_errors
from ..outputs.integrity import STATE_NAME

_CHUNK_BYTES = 64 << 20


@contextmanager
def checkpoint_on_every_host(checkpoint: Path) -> Iterator[Path]:
    """Yield a folder in which this process can read the main process's `checkpoint`. All processes must call this.

    That is `checkpoint` itself where it holds the same trainer state, and otherwise a temporary copy on this host.
    """
    if world_size() == 1:
        yield checkpoint
        return
    own_state = str(read_json(checkpoint / STATE_NAME))  # compared as text, since a NaN equals nothing
    has_checkpoint = own_state == broadcast_from_main(own_state)
    if all(gather_object([has_checkpoint])):
        yield checkpoint
        return

    with ExitStack() as cleanup:
        copy = None
        if local_rank() == 0 and not has_checkpoint:
            copy = Path(cleanup.enter_context(TemporaryDirectory()), checkpoint.name)
        files = [file for file in checkpoint.rglob("*") if file.is_file()] if is_main_process() else []
        for name in broadcast_from_main([file.relative_to(checkpoint) for file in files]):
            _broadcast_file(checkpoint / name, None if copy is None else copy / name)
        # The first process of each host tells the host's others where to read.
        folders = gather_object([copy or checkpoint])
        yield folders[global_rank() - local_rank()]


def _broadcast_file(source: Path, destination: Path | None) -> None:
    """The main process reads `source`, and each process that has a `destination` writes it there."""
    with explain_write_errors(destination or source), ExitStack() as files:
        reader = files.enter_context(source.open("rb")) if is_main_process() else None
        writer = None
        if destination is not None:
            destination.parent.mkdir(parents=True, exist_ok=True)
            writer = files.enter_context(destination.open("wb"))
        while True:
            chunk = broadcast_from_main(reader.read(_CHUNK_BYTES) if reader else b"")
            if not chunk:
                return
            if writer is not None:
                writer.write(chunk)
