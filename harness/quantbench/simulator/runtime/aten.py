"""torch's own CUDA kernels come with no PTX. So each ATen operator runs its CPU kernel, on the same memory."""

import re
import warnings
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from quantbench.errors import NotSimulated, first_line
from quantbench.simulator.counting import bytes_of, note_operator

if TYPE_CHECKING:
    from quantbench.simulator.runtime.bridge import RuntimeGpu

_CPU = torch.device("cpu")
_LAUNCH_NOTHING = {"empty", "empty_strided", "resize_", "set_", "is_set_to", "record_stream", "_efficientzerotensor"}
_WITHOUT_A_CUDA_ENTRY = ("aten::copy_", "aten::ldexp.Tensor")  # and yet they launch kernels
_TAKE_HOST_TENSORS = {"copy_", "index", "_index_put_impl_"}
_MAY_WRITE_LESS = re.compile("copy|index|scatter|masked|put")
_registrations: list[torch.library.Library] = []  # they end with their Library


def divert_operators(gpu: "RuntimeGpu") -> None:
    """Over the CUDA dispatch key, so it holds in every thread and inside C++ extensions."""
    torch.cuda._sleep = lambda cycles: None  # it launches a kernel, and is no operator
    torch.backends.cudnn.enabled = False  # these choose operators that have no CPU kernel
    for backend in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{backend}_sdp")(False)
    _registrations.append(library := torch.library.Library("aten", "IMPL"))
    of_aten = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    names = [name for name in of_aten if torch._C._dispatch_has_kernel_for_dispatch_key(name, "CUDA")]
    with warnings.catch_warnings(action="ignore"):
        for name in {*names, *_WITHOUT_A_CUDA_ENTRY}:
            base, _, overload = name.removeprefix("aten::").partition(".")
            operator = getattr(getattr(torch.ops.aten, base), overload or "default")
            if base not in _LAUNCH_NOTHING and not operator.is_view:
                library.impl(operator, partial(_call, gpu, operator), "CUDA", allow_override=True)


def _call(gpu: "RuntimeGpu", operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    gpu.require_no_fault()
    schema, name = operator._schema, operator._opname
    given = dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs
    outputs = [given.get(argument.name) for argument in schema.arguments if argument.alias_info and argument.is_write]
    written = [tensor for tensor in tree_leaves(outputs) if tensor is not None]
    tensors = [value for value in tree_leaves(given) if isinstance(value, Tensor)]
    if name not in _TAKE_HOST_TENSORS and any(tensor.is_cpu and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} has some on the CPU")
    if (is_captured := gpu.is_capturing) and _waits_for_the_device(operator, given, tensors):
        raise RuntimeError(f"operation not permitted when stream is capturing: {operator} waits for the device")
    numbers = (argument for argument in schema.arguments if isinstance(given.get(argument.name), Number))
    if any(str(argument.type) == "Tensor" for argument in numbers):
        operator = operator.overloadpacket  # the 15 of `x & 15` comes as a number, which needs another overload
    gpu.begin_other_work()
    run = partial(_run, gpu, operator, args, kwargs, written)
    try:
        return _capture(gpu, run, written) if is_captured else run()
    except NotImplementedError as error:
        gpu.keep_fault(gap := NotSimulated(f"torch runs this {name} only on a GPU ({first_line(error)[:120]})"))
        raise gap from None


def _waits_for_the_device(operator: Any, given: dict[str, Any], tensors: list[Tensor]) -> bool:
    if operator._opname in _TAKE_HOST_TENSORS:
        masks = [index for index in given.get("indices", ()) if index is not None and index.dtype == torch.bool]
        is_a_fill = "values" in given and given["values"].numel() == 1  # which torch does by masked_fill_
        on_host = (tensor for tensor in tensors if tensor.is_cpu and (tensor.dim() or tensor is given["self"]))
        return bool(masks and not is_a_fill) or any(not tensor.is_pinned() for tensor in on_host)
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return not tags.isdisjoint(operator.tags) and given.get("output_size") is None


def _capture(gpu: "RuntimeGpu", run: partial, written: list[Tensor]) -> Any:
    """A capture must change nothing, but needs the results' shapes."""
    before = [(alias, alias.clone()) for alias in map(_on_cpu, written)]
    results = run()
    for alias, saved in before:
        alias.copy_(saved)

    def replay() -> None:
        for kept, new in zip(tree_leaves(results), tree_leaves(run()), strict=True):
            if isinstance(kept, Tensor) and kept is not new:
                _on_cpu(kept).copy_(_on_cpu(new))
        gpu.end_other_work(_surely_written(run.args[1], results, written))

    gpu.enqueue(replay)
    return results


def _run(gpu: "RuntimeGpu", operator: Any, args: tuple, kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    aliases = {id(tensor): _on_cpu(tensor) for tensor in written}
    originals = {id(aliases[id(tensor)]): tensor for tensor in written}
    args, kwargs = tree_map(lambda given: aliases.get(id(given), _on_cpu(given)), (args, kwargs))
    results = operator(*args, **kwargs)
    note_operator(operator.__name__.partition(".")[0], bytes_of(tree_leaves((args, kwargs, results))))
    for tensor in written:
        if (alias := aliases[id(tensor)]).shape != tensor.shape:  # an empty out= tensor
            _on_cpu(tensor.resize_(alias.shape)).copy_(alias)
    results = tree_map(lambda value: originals[id(value)] if id(value) in originals else _on_gpu(value), results)
    gpu.end_other_work(_surely_written(operator, results, written))
    return results


def _surely_written(operator: Any, results: Any, written: list[Tensor]) -> list[Tensor]:
    """By a kernel. A copy may be none, and an operator in place may write only a part."""
    if written and _MAY_WRITE_LESS.search(operator.__name__):
        return []
    return [result for result in tree_leaves(results) if isinstance(result, Tensor) and result.is_contiguous()]


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.device):
        return _CPU
    if isinstance(value, torch.Generator) and value.device.type == "cuda":
        value.set_offset(value.get_offset() + 4)
        return torch.Generator().manual_seed(hash((value.initial_seed(), value.get_offset())) % 2**63)
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    if not value.numel():
        return torch.empty(value.shape, dtype=value.dtype, device=_CPU)
    storage = value.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
    alias = torch.empty(0, dtype=value.dtype, device=_CPU)
    alias.set_(same, value.storage_offset(), value.shape, value.stride())
    torch._C._set_conj(alias, value.is_conj())
    torch._C._set_neg(alias, value.is_neg())
    return alias


def _on_gpu(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    result = torch.empty_like(value, device="cuda")
    _on_cpu(result).copy_(value)
    return result
