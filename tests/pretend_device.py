"""Every task on an accelerator. Without one, a pretend device stands in, which cannot be undone in a process.

python pretend_device.py CASES_AS_JSON

There are two such devices. Their tensors compute on the CPU but, as on a GPU, neither mix with those of another device
nor turn into NumPy arrays. Only what a back end implements in C++ is replaced, so PyTorch's Python checks still run.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from transformers import PreTrainedModel

aten = torch.ops.aten
NAME = "pretend"
CPU = torch.device("cpu")
QUICK = {"per_device_train_batch_size": 4, "optim": "adamw_torch", "save_strategy": "no", "group_by": "duplicates"}
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Backend:
    """What `torch.cuda` is for a GPU."""

    index = 0

    def is_available(self):
        return True

    is_initialized = is_available

    def device_count(self):
        return 2

    def current_device(self):
        return self.index

    def set_index(self, index):
        assert 0 <= index < self.device_count()
        self.index = index

    def get_amp_supported_dtype(self):
        return [torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        pass

    def manual_seed_all(self, seed):
        pass

    def _is_in_bad_fork(self):
        return False


BACKEND = Backend()


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, index):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        with torch.inference_mode(values.is_inference()):
            tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **layout, device=f"{NAME}:{index}")
        tensor.values_ = values
        return tensor

    def __tensor_flatten__(self):
        return ["values_"], self.device.index

    @staticmethod
    def __tensor_unflatten__(inner, index, *_):
        return Elsewhere(inner["values_"], index)

    def __reduce_ex__(self, protocol):
        return self.detach().cpu().__reduce_ex__(protocol)

    def tolist(self):
        return self.values_.tolist()

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        return run(operator, args, kwargs or {})


def check_same_device(operator, args, tensors):
    """As with CUDA, a copy may cross devices, a CPU tensor may index, and a CPU scalar goes with anything."""
    if operator is aten.copy_.default:
        return
    if operator.overloadpacket in INDEXING and isinstance(args[0], Elsewhere):
        tensors = [args[0], *args[2:3]]
    if len({each.device for each in tensors if each.ndim or isinstance(each, Elsewhere)}) > 1:
        raise RuntimeError(f"{operator} got tensors on two devices")


def map_tensors(function, value):
    """PyTorch's `tree_map` is too slow to be called for every operator."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)(map_tensors(function, each) for each in value)
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    return value


def run(operator, args, kwargs):
    tensors = []
    map_tensors(tensors.append, (args, kwargs))
    sources = [each.device for each in tensors if isinstance(each, Elsewhere)]
    target = kwargs.get("device")
    if not sources and (target is None or target.type != NAME):
        return operator(*args, **kwargs)
    if sources:
        check_same_device(operator, args, tensors)
        if kwargs.get("generator") is not None and kwargs["generator"].device == CPU and target != CPU:
            raise RuntimeError(f"{operator} got a generator on the CPU")
    own, named = map_tensors(lambda each: each.values_ if isinstance(each, Elsewhere) else each, (args, kwargs))
    result = operator(*own, **named | ({"device": CPU} if target else {}))
    destination = args[0].device if operator is aten.copy_.default else target or sources[0]
    if destination.type == "cpu":
        return result
    index = BACKEND.index if destination.index is None else destination.index
    result = map_tensors(lambda each: Elsewhere(each, index), result)
    return return_and_correct_aliasing(operator, args, kwargs, result) if sources else result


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
    from torch.utils import backend_registration

    backend_registration._setup_privateuseone_for_python_backend(NAME, BACKEND)
    torch._C._accelerator_setDeviceIndex = BACKEND.set_index
    torch._C._accelerator_getDeviceIndex = BACKEND.current_device
    torch._C._accelerator_isAllocatorInitialized = lambda: False
    torch.autograd.set_multithreading_enabled(False)  # autograd would look for a thread of the second device
    # Fused kernels are a back end's own.
    torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH).__enter__()
    save = PreTrainedModel.save_pretrained  # it reads the tensors' addresses

    def save_from_the_cpu(model, *given, state_dict=None, **named):
        tensors = {name: each.cpu() for name, each in (state_dict or model.state_dict()).items()}
        save(model, *given, state_dict=tensors, **named)

    PreTrainedModel.save_pretrained = save_from_the_cpu
    Pretending().__enter__()
    FromLists().__enter__()


def check_strictness(device):
    there = torch.ones(2, device=device)
    for fault in (lambda: there + torch.ones(2), there.numpy, lambda: torch.ones(2)[there.long()]):
        try:
            fault()
        except (RuntimeError, TypeError):
            continue
        raise AssertionError("the device let a misplaced tensor through")


def check_names(kind, data, folder):
    """Each way of naming a device, for training and for prediction."""
    from hf_vit_igpt import InputError, Predictor, train

    last = torch.accelerator.device_count() - 1
    names = [(kind, 0), (torch.device(kind), 0), (f"{kind}:0", 0), (f"{kind}:{last}", last), (last, last)]
    for name, index in names:
        torch.accelerator.set_device_index(0)
        run = train("segmentation", data, model=folder, device=name, **QUICK, max_steps=1)
        assert run.model.device == torch.device(kind, index), name
    torch.accelerator.set_device_index(0)
    for name, index in [*names, (None, 0), (str(last), last)]:
        assert Predictor(folder, device=name).model.device == torch.device(kind, index), name
    for name in ("cpu", "cpu:0", CPU, -1):
        assert Predictor(folder, device=name).model.device == CPU, name
    for name in (f"{kind}:{last + 1}", last + 1, "gpu"):
        with pytest.raises(InputError, match="there is no device"):
            train("segmentation", data, model=folder, device=name)


def check_task(device, task, data, folder, **options):
    """Train on from a saved model, then use it there and on the CPU."""
    from hf_vit_igpt import Predictor, evaluate, explain, sample, train
    from hf_vit_igpt.tasks import get_task

    run = train(task, data, model=folder, device=device, max_steps=2, **QUICK | options)
    assert run.model.device == device
    here, there = Predictor(run, device="cpu"), Predictor(run, device=device)
    images = sorted(Path(data).rglob("*.[pj][np]g"))[:2]
    asked = {"reid": {"gallery": images}, "restoration": {"restoration": "sr2"}}.get(task, {})
    for predictor in (there, Predictor(run, device=device, optimize="fast")):
        assert all(result.to_dict() and result.plot() for result in predictor(images, **asked))
    if task != "restoration":
        np.testing.assert_allclose(there.embed(images), here.embed(images), atol=1e-2)
    assert evaluate(there, data)["num_images"]
    accepted = [option.name for option in get_task(task).sample_options]
    if accepted:
        assert sample(there, num_images=2, **({"complete": images[:1]} if "complete" in accepted else {})).images
    if there._inference.explains(there.model):
        assert explain(there, images[0]).heat.any()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    # Matplotlib has read every array by the time a figure is drawn, and drawing is slow.
    Figure.savefig = lambda figure, file, **_: Image.new("RGB", (8, 8)).save(file, "png")
    if not torch.cuda.is_available():
        pretend()
    kind = torch.accelerator.current_accelerator().type
    # The last device, so that a tensor which is left on the default one shows.
    device = torch.device(kind, torch.accelerator.device_count() - 1)
    check_strictness(device)
    cases = json.loads(sys.argv[1])
    for case in cases:
        print(case["task"], case["folder"], flush=True)
        check_task(device, **case)
    quickest = next(case for case in cases if case["task"] == "segmentation")
    check_names(kind, quickest["data"], quickest["folder"])
