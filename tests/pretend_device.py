"""Every task on an accelerator. Without one, a pretend device stands in, which cannot be undone in a process.

python pretend_device.py CASES_AS_JSON

Its tensors compute on the CPU but, as on a GPU, neither mix with CPU tensors nor turn into NumPy arrays.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map
from transformers import PreTrainedModel

aten = torch.ops.aten
NAME = "pretend"
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=f"{NAME}:0")
        tensor.values_ = values
        return tensor

    def __tensor_flatten__(self):
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Elsewhere(inner["values_"])

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def run(operator, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    is_there, target = any(isinstance(each, Elsewhere) for each in tensors), kwargs.get("device")
    if not is_there and (target is None or target.type != NAME):
        return operator(*args, **kwargs)
    # As with CUDA, a copy may cross, a CPU tensor may index, and a CPU scalar goes with anything.
    is_indexed = operator.overloadpacket in INDEXING and isinstance(args[0], Elsewhere)
    checked = [args[0], *args[2:3]] if is_indexed else [] if operator is aten.copy_.default else tensors
    if is_there and any(each.ndim and not isinstance(each, Elsewhere) for each in checked):
        raise RuntimeError(f"{operator} got tensors on two devices")
    if (
        is_there
        and getattr(kwargs.get("generator"), "device", None) == torch.device("cpu")
        and target != torch.device("cpu")
    ):
        raise RuntimeError(f"{operator} got a generator on the CPU")
    own, named = tree_map(lambda each: each.values_ if isinstance(each, Elsewhere) else each, (args, kwargs))
    result = operator(*own, **named | ({"device": torch.device("cpu")} if target else {}))
    if (target and target.type == "cpu") or (operator is aten.copy_.default and not isinstance(args[0], Elsewhere)):
        return result
    result = tree_map(lambda each: Elsewhere(each) if isinstance(each, torch.Tensor) else each, result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if is_there else result


class Pretending(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


class FromLists(torch.overrides.TorchFunctionMode):
    """Tensors that are made from Python's lists do not pass the dispatch mode on their way to a device."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function is torch.Tensor.new_tensor and isinstance(like := args[0], Elsewhere):
            function, args, kwargs = torch.tensor, args[1:], {"dtype": like.dtype, "device": like.device} | kwargs
        if function in (torch.tensor, torch.as_tensor) and NAME in str(kwargs.get("device")):
            return function(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and isinstance(args[0], Elsewhere):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            index = tuple(torch.as_tensor(each) if isinstance(each, list | np.ndarray) else each for each in index)
            values = [torch.as_tensor(each, dtype=args[0].dtype).to(args[0].device) for each in args[2:]]
            args = args[0], index, *values
        return function(*args, **kwargs)


def pretend():
    """Returns the device. What a back end written in C++ would bring is filled in here."""
    from torch.utils import backend_registration

    backend_registration._setup_privateuseone_for_python_backend(NAME)
    module = getattr(torch, NAME)
    module.get_amp_supported_dtype = lambda: [torch.bfloat16]
    module.get_rng_state, module.set_rng_state = (lambda *_: torch.get_rng_state()), (lambda *_: None)
    torch.accelerator.set_device_index = lambda _: None
    torch.accelerator.device_count = lambda: 1
    torch.accelerator.empty_cache = lambda: None
    # Fused kernels are a back end's own.
    torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH).__enter__()
    save = PreTrainedModel.save_pretrained  # it reads the tensors' addresses

    def save_from_the_cpu(model, *given, state_dict=None, **named):
        tensors = {name: each.cpu() for name, each in (state_dict or model.state_dict()).items()}
        save(model, *given, state_dict=tensors, **named)

    PreTrainedModel.save_pretrained = save_from_the_cpu
    Pretending().__enter__()
    FromLists().__enter__()
    return torch.device(NAME, 0)


def check_strictness(device):
    there = torch.ones(2, device=device)
    for fault in (lambda: there + torch.ones(2), there.numpy, lambda: torch.ones(2)[there.long()]):
        try:
            fault()
        except (RuntimeError, TypeError):
            continue
        raise AssertionError("the device let a misplaced tensor through")


def check_task(device, task, data, folder, **options):
    """Train on from a saved model, then use it there and on the CPU."""
    from hf_vit_igpt import Predictor, evaluate, explain, sample, train
    from hf_vit_igpt.tasks import get_task

    quick = {"max_steps": 2, "per_device_train_batch_size": 4, "optim": "adamw_torch", "save_strategy": "no"}
    run = train(task, data, model=folder, device=device, **quick | options)
    assert run.model.device.type == device.type
    here, there = Predictor(run, device="cpu"), Predictor(run, device=device)
    images = sorted(Path(data).rglob("*.[pj][np]g"))[:2]
    asked = {"reid": {"gallery": images}, "restoration": {"restoration": "sr2"}}.get(task, {})
    for predictor in (there, Predictor(run, device=device, optimize="fast")):
        assert all(result.to_dict() and result.plot() for result in predictor(images, **asked))
    if task != "restoration":
        np.testing.assert_allclose(there.embed(images), here.embed(images), atol=1e-2)
    assert evaluate(there, data)["num_images"]
    if accepted := get_task(task).sample_options:
        assert sample(there, num_images=2, **({"complete": images[:1]} if "complete" in accepted else {})).images
    if there._inference.explains(there.model):
        assert explain(there, images[0]).heat.any()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    device = torch.device("cuda", 0) if torch.cuda.is_available() else pretend()
    check_strictness(device)
    for case in json.loads(sys.argv[1]):
        print(case["task"], case["folder"], flush=True)
        check_task(device, **case)
