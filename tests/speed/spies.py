"""Seeing from outside what PyTorch runs."""

from contextlib import contextmanager

from torch.nn.modules.module import register_module_forward_pre_hook


@contextmanager
def record_pytorch_calls():
    """Yields a list of each module that is called. Unlike a module's own hook, a global one turns no engine off."""
    modules = []
    with register_module_forward_pre_hook(lambda module, _: modules.append(module)):
        yield modules
