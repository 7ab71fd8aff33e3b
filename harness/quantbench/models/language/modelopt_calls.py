"""Every call into NVIDIA's ModelOpt: calibrating, giving each layer its format, and exporting."""

import copy
import glob
import io
import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from quantbench.models.language.layers import Group, with_layers
from quantbench.models.language.loading import quiet_libraries
from quantbench.models.language.study import Study
from quantbench.progress import announce, tracked

_FP8 = {"num_bits": (4, 3), "axis": None, "block_sizes": None}
# ModelOpt's FP8_PER_CHANNEL_PER_TOKEN, for layers that calibration cannot reach: weights, then inputs.
_UNCALIBRATED_FP8 = (
    {"num_bits": (4, 3), "axis": 0},
    {"num_bits": (4, 3), "type": "dynamic", "block_sizes": {-1: None}},
)
_ROLES = ("weight_quantizer", "input_quantizer")
_HEADS = ("*lm_head*", "*mtp.*")


@contextmanager
def _modelopt() -> Iterator[Any]:
    """ModelOpt prints its progress to stdout, and warns of the packages and GPUs that it could also use."""
    with quiet_libraries(), warnings.catch_warnings(action="ignore"), redirect_stdout(io.StringIO()):
        import modelopt.torch.quantization as mtq

        yield mtq


def left_alone(names: Collection[str]) -> set[str]:
    """Routers, gates and vision towers, as in ModelOpt's own recipe. Engines expect them in float."""
    with _modelopt() as mtq:
        rules = [rule for rule in mtq.NVFP4_DEFAULT_CFG["quant_cfg"] if rule.get("enable") is False]
    patterns = {rule["quantizer_name"] for rule in rules} - {"*", *_HEADS}
    return {name for name in names if any(fnmatchcase(f"{name}.weight_quantizer", pattern) for pattern in patterns)}


class Calibrated:
    """A model with ModelOpt's quantizers in it, which shares its float weights with the study's."""

    def __init__(self, study: Study, model: nn.Module, names: Collection[str], unreached: Collection[str]) -> None:
        self._study, self._names = study, names

        def run(instrumented: nn.Module) -> None:
            for batch in tracked(study.calibration, "calibrating"):
                study.metric.run(instrumented, batch)

        with _modelopt() as mtq:
            recipe = {rule["quantizer_name"]: rule.get("cfg") for rule in mtq.NVFP4_DEFAULT_CFG["quant_cfg"]}
            chosen = dict.fromkeys(names, tuple(recipe[f"*{role}"] for role in _ROLES))
            rules = [
                {"quantizer_name": f"{glob.escape(name)}.{role}", "cfg": copy.deepcopy(attributes)}
                for name, both in (chosen | dict.fromkeys(unreached, _UNCALIBRATED_FP8)).items()
                for role, attributes in zip(_ROLES, both, strict=True)
            ]
            # A later rule wins.
            config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules], "algorithm": "max"}
            self._model = mtq.quantize(with_layers(model, {}), config, run)

    def input_amax(self, name: str) -> Tensor:
        return self._model.get_submodule(name).input_quantizer.amax.float().reshape(())

    def export(self, formats: Mapping[str, str], groups: Collection[Group], folder: Path) -> dict[str, str]:
        """Uses the model up. Returns the name that each layer has in the checkpoint."""
        announce("exporting")
        with _modelopt():
            for name in self._names:
                for quantizer in (getattr(self._model.get_submodule(name), role) for role in _ROLES):
                    # Both formats calibrate to one maximum for each tensor, so a layer can change between them.
                    if formats.get(name) == "fp8":
                        quantizer.set_from_attribute_config(_FP8)
                    elif name not in formats:
                        quantizer.disable()
            self._restore_types_and_untie(formats)
            if self._study.tokenizer is None:
                self._export_module([group for group in groups if formats.get(group[0]) == "nvfp4"], folder)
                return {name: name for name in formats}
            rename = self._export_pretrained(folder)
        return {name: rename(name) for name in formats}

    def _restore_types_and_untie(self, quantized: Collection[str]) -> None:
        """New parameters, since the export packs weights in place. A quantized one is tied to no other."""
        model, restored = self._model, {}
        for name, parameter in model.named_parameters():
            restored[id(parameter)] = nn.Parameter(parameter.to(self._study.stored_dtypes.get(name)), False)
        for path, module in model.named_modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                shared = restored[id(parameter)]
                setattr(module, name, nn.Parameter(shared.data, False) if path in quantized else shared)
        # While the config says that they are tied, an engine replaces the FP8 head with the embedding.
        if self._study.head in quantized and hasattr(model, "config"):
            model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
            model.all_tied_weights_keys = {}

    def _export_pretrained(self, folder: Path) -> Any:
        from modelopt.torch.export import export_hf_checkpoint
        from modelopt.torch.export.quant_aware_conversion import build_reverse_name_mapper

        # With a source folder, ModelOpt would copy whatever else is in it, scripts included.
        self._model.config._name_or_path = ""
        rename = build_reverse_name_mapper(self._model) or str
        export_hf_checkpoint(self._model, dtype=self._model.dtype, export_dir=folder)
        self._study.tokenizer.save_pretrained(folder)
        return rename

    def _export_module(self, merged: Collection[Group], folder: Path) -> None:
        """The steps of `export_hf_checkpoint` that need no transformers model."""
        from modelopt.torch.export.quant_utils import get_quant_config, preprocess_linear_fusion
        from modelopt.torch.export.unified_export_hf import pack_quantized_weights

        for group in merged:
            preprocess_linear_fusion([self._model.get_submodule(name) for name in group])
        config = get_quant_config(self._model)
        pack_quantized_weights(self._model, next(self._model.parameters()).dtype)
        tensors = {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in self._model.state_dict().items()
            if "_quantizer." not in name
        }
        save_file(tensors, folder / "model.safetensors")
        (folder / "hf_quant_config.json").write_text(json.dumps(config, indent=4) + "\n", encoding="utf-8")
