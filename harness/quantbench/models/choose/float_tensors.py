"""A float checkpoint's tensors under transformers' names, a few at a time, converted as `from_pretrained` does it."""

import copy
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from quantbench.checkpoints.architectures.decoder import OTHER_TOWERS
from quantbench.checkpoints.checkpoint import Checkpoint
from quantbench.errors import InputError
from quantbench.models.language.loading import explaining_failure


@dataclass
class _Conversion:
    """Such as the stacking of all experts."""

    converter: Any  # None: the tensor is only renamed
    sources: list[tuple[str, str]] = field(default_factory=list)  # each stored name, with the pattern that it matched


class FloatTensors:
    def __init__(self, skeleton: Any, checkpoint: Checkpoint) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

        self._skeleton, self._checkpoint = skeleton, checkpoint
        self._empty = skeleton.state_dict(keep_vars=True)
        self._conversions: dict[str, _Conversion] = {}
        self._first_target: dict[str, str] = {}  # one conversion may give several tensors
        mapping = get_model_conversion_mapping(skeleton)
        renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
        for stored in sorted(checkpoint.store.tensors, key=dot_natural_key):
            name, pattern = rename_source_key(stored, renamings, converters, skeleton.base_model_prefix, self._empty)
            if name not in self._empty and stored in self._empty:
                name, pattern = stored, None
            converter = next((entry for entry in converters if pattern in entry.source_patterns), None)
            self._conversions.setdefault(name, _Conversion(converter)).sources.append((stored, pattern))
            first, *_ = targets = converter.target_patterns if converter else [name]
            self._first_target |= {name.replace(first, target): name for target in targets}

    def read(self, names: Collection[str]) -> dict[str, Tensor]:
        """Those that the checkpoint has, in the type that transformers would load them in."""
        names = [name for name in names if name in self._first_target and name in self._empty]
        tensors: dict[str, Tensor] = {}
        for first in dict.fromkeys(self._first_target[name] for name in names):
            tensors |= self._convert(first)
        return {name: self._as_loaded(name, tensors[name]) for name in names if name in tensors}

    def _convert(self, name: str) -> dict[str, Tensor]:
        conversion, load = self._conversions[name], self._checkpoint.store.load
        if conversion.converter is None:
            return {name: load(conversion.sources[0][0])}
        converter = copy.deepcopy(conversion.converter)
        for stored, pattern in conversion.sources:
            converter.add_tensor(name, stored, pattern, partial(load, stored))
        with explaining_failure(self._checkpoint.origin):
            converted = converter.convert(name, model=self._skeleton, config=self._skeleton.config)
        return {target: values[0] if isinstance(values, list) else values for target, values in converted.items()}

    def _as_loaded(self, name: str, tensor: Tensor) -> Tensor:
        if tensor.is_floating_point() and not all(bound.isfinite() for bound in torch.aminmax(tensor)):
            raise InputError(f"{self._checkpoint.origin} has NaN or infinity in {name}: download or save it again")
        dtype = self._empty[name].dtype
        kept_wide = self._skeleton._get_dtype_plan(dtype)
        return tensor if any(re.search(glob.replace("*", ".*"), name) for glob in kept_wide) else tensor.to(dtype)

    def require_whole(self) -> None:
        present = {id(tensor) for name, tensor in self._empty.items() if name in self._first_target}  # some are tied
        optional = [OTHER_TOWERS.pattern, *(self._skeleton._keys_to_ignore_on_load_missing or ())]
        for name, tensor in self._empty.items():
            if id(tensor) not in present and not any(re.search(pattern, name) for pattern in optional):
                raise InputError(
                    f"{self._checkpoint.origin} lacks {name}, which would be random: give a whole causal language model"
                )
