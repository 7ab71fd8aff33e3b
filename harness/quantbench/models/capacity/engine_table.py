"""Which formats an engine runs on which card, and with which kernel. What is not listed is not known to start.

Read in the source of vLLM 0.36.0 (model_executor/kernels/linear and layers/quantization/compressed_tensors) and of
SGLang 1.0.1 (srt/layers/quantization/compressed_tensors), for a compressed-tensors checkpoint and default options.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantbench.kernels.targets import ADA_ON, AMPERE_ON, CPU, HOPPER_ON, TARGETS

Targets = tuple[str, ...]


@dataclass(frozen=True)
class EngineKernel:
    formats: str  # requests, with spaces between
    activations: str | None  # as the checkpoint declares them
    targets: Targets
    name: str  # of the kernel for a linear layer. Experts have their own
    has_experts: bool = True  # routed experts start too
    only_experts: bool = False
    ignores_activations: bool = False  # x stays in float
    needs_marlin_tiles: bool = False  # it pads nothing along K
    failure: str = ""  # the engine picks this kernel, and then stops


@dataclass(frozen=True)
class ServingEngine:
    title: str
    kernels: tuple[EngineKernel, ...]  # of two that fit, the first is the usual one
    caches: Mapping[str, Targets]  # the quantized ones
    methods: tuple[str, ...]  # each quant_method that it loads
    takes_act_order: bool = True
    refused_heads: Mapping[tuple[str, int], Targets] = field(default_factory=dict)  # by cache, and the size of a head
    refuses_float16: tuple[str, ...] = ()  # families
    caveats: Mapping[str, str] = field(default_factory=dict)  # by target


_RDNA4, _BLACKWELL, _BEFORE_BLACKWELL = ("gfx1201",), ("sm100", "sm120"), ("sm80", "sm89", "sm90")
_BUT_HOPPER = ("sm80", "sm89", *_BLACKWELL)  # on Hopper, vLLM prefers Machete and Humming to Marlin
_FP8, _INT4 = "fp8:channel fp8:tensor", "int4:g32 int4:g64 int4:g128"
_NO_INT8 = "its CUTLASS kernel has no int8 for Blackwell"
_METHODS = ("compressed-tensors", "fp8", "modelopt", "gptq", "awq", "auto-round", "quark", "mxfp4")

_VLLM = (
    EngineKernel("dense", None, ("sm70", *AMPERE_ON), "cuBLAS"),
    EngineKernel("dense", None, _RDNA4, "hipBLAS"),
    EngineKernel("dense", None, (CPU,), "oneDNN"),
    EngineKernel(_FP8, "e4m3/token", ADA_ON, "CUTLASS"),
    EngineKernel(_FP8, "e4m3/token", _RDNA4, "torch._scaled_mm"),
    EngineKernel(_FP8, "e4m3/token", (CPU,), "torch._scaled_mm", has_experts=False),
    EngineKernel("fp8:block", "e4m3/128", HOPPER_ON, "DeepGEMM or CUTLASS"),
    EngineKernel("fp8:block", "e4m3/128", _RDNA4, "Triton"),
    EngineKernel(f"{_FP8} fp8:block", None, AMPERE_ON, "Humming", has_experts=False),
    EngineKernel(_FP8, None, (CPU, *_RDNA4), "torch (weights widened to 16 bits)", has_experts=False),
    EngineKernel(_FP8, "e4m3/token", ("sm80",), "Humming", ignores_activations=True),
    EngineKernel("fp8:block", "e4m3/128", ("sm80",), "Humming", ignores_activations=True),
    EngineKernel("fp8:block", "e4m3/128", ("sm89",), "Marlin", ignores_activations=True),
    EngineKernel("int8:channel", "int8/token", _BEFORE_BLACKWELL, "CUTLASS"),
    EngineKernel("int8:tensor", "int8/token", _BEFORE_BLACKWELL, "CUTLASS", has_experts=False),
    EngineKernel("int8:channel int8:tensor", "int8/token", _BLACKWELL, "CUTLASS", failure=_NO_INT8),
    EngineKernel("int8:channel", "int8/token", _RDNA4, "Triton"),
    EngineKernel("int8:channel int8:tensor", "int8/token", (CPU,), "oneDNN", has_experts=False),
    EngineKernel("int8:channel", None, _BUT_HOPPER, "Marlin", has_experts=False),
    EngineKernel("int8:channel", None, ("sm90",), "Machete or Humming", has_experts=False),
    EngineKernel("int8:channel", None, _RDNA4, "RDNA W8A16", has_experts=False),
    EngineKernel(_INT4, None, _BUT_HOPPER, "Marlin"),
    EngineKernel("int4:channel", None, _BUT_HOPPER, "Marlin", has_experts=False),
    EngineKernel("int4:g32", None, ("sm90",), "Humming"),
    EngineKernel("int4:g64 int4:g128", None, ("sm90",), "Machete or Humming"),
    EngineKernel("int4:channel", None, ("sm90",), "Machete or Humming", has_experts=False),
    EngineKernel(_INT4, None, _RDNA4, "RDNA W4A16"),
    EngineKernel("int4", None, (CPU,), "WNA16", failure="its kernel is not built for a CPU with only AVX2"),
    EngineKernel("mxfp4", "mxfp4", _BLACKWELL, "FlashInfer"),  # also where the checkpoint declares no activations
    EngineKernel("mxfp4", None, _BLACKWELL, "its MXFP4 experts", only_experts=True),
    EngineKernel("mxfp4 nvfp4", None, ("sm80", "sm89"), "Marlin"),
    EngineKernel("mxfp4 nvfp4", None, ("sm90",), "Humming"),
    EngineKernel("mxfp4", "mxfp4", ("sm80", "sm89"), "Marlin", ignores_activations=True),
    EngineKernel("mxfp4", "mxfp4", ("sm90",), "Humming", ignores_activations=True),
    EngineKernel("mxfp4", None, _RDNA4, "an emulation", has_experts=False),
    EngineKernel("mxfp4", "mxfp4", _RDNA4, "an emulation", has_experts=False),
    EngineKernel("nvfp4", "nvfp4", _BLACKWELL, "FlashInfer"),
    EngineKernel("nvfp4", None, ("sm100",), "FlashInfer"),
    EngineKernel("nvfp4", None, ("sm120",), "Marlin"),
    EngineKernel("nvfp4", "nvfp4", ("sm80", "sm89"), "Marlin", ignores_activations=True),
    EngineKernel("nvfp4", "nvfp4", ("sm90",), "Humming", ignores_activations=True),
    EngineKernel("nvfp4", "nvfp4", _RDNA4, "an emulation", has_experts=False),
)

_SGLANG = (
    EngineKernel("dense", None, AMPERE_ON, "cuBLAS"),
    EngineKernel("dense", None, (CPU,), "torch"),
    EngineKernel("fp8:channel", "e4m3/token", ADA_ON, "CUTLASS"),
    EngineKernel("fp8:tensor", "e4m3/token", ADA_ON, "CUTLASS or torch._scaled_mm"),
    EngineKernel("fp8:block", "e4m3/128", HOPPER_ON, "DeepGEMM or CUTLASS"),
    EngineKernel("fp8:block", "e4m3/128", ("sm89",), "Triton"),
    EngineKernel(_FP8, None, AMPERE_ON, "Marlin", has_experts=False),
    EngineKernel(_FP8, "e4m3/token", ("sm80",), "Marlin", has_experts=False, ignores_activations=True),
    EngineKernel("int8:channel int8:tensor", "int8/token", _BEFORE_BLACKWELL, "CUTLASS", has_experts=False),
    EngineKernel("int8:channel int8:tensor", "int8/token", _BLACKWELL, "CUTLASS", failure=_NO_INT8),
    EngineKernel("int8:channel int4:channel", None, AMPERE_ON, "Marlin", has_experts=False, needs_marlin_tiles=True),
    EngineKernel(_INT4, None, AMPERE_ON, "Marlin", needs_marlin_tiles=True),
    EngineKernel("mxfp4", None, AMPERE_ON, "Marlin"),
    EngineKernel("mxfp4", "mxfp4", AMPERE_ON, "Marlin", ignores_activations=True),
    EngineKernel("nvfp4", "nvfp4", _BLACKWELL, "FlashInfer"),
    EngineKernel("nvfp4", None, ("sm100",), "FlashInfer"),
    EngineKernel("nvfp4", None, (*_BEFORE_BLACKWELL, "sm120"), "Marlin"),
    EngineKernel("nvfp4", "nvfp4", _BEFORE_BLACKWELL, "Marlin", ignores_activations=True),
)

SERVING_ENGINES = {
    "vllm": ServingEngine(
        "vLLM 0.36.0",
        _VLLM,
        {"fp8": (*AMPERE_ON, *_RDNA4), "nvfp4": AMPERE_ON},
        (*_METHODS, "fbgemm_fp8"),
        takes_act_order=False,
        refused_heads={("nvfp4", 64): (*_BEFORE_BLACKWELL, "sm120")},
        refuses_float16=("gemma2", "gemma3"),
        caveats={"sm70": "vLLM 0.36.0 has code for a V100 only if you build it with a CUDA before 12.8"},
    ),
    "sglang": ServingEngine("SGLang 1.0.1", _SGLANG, {"fp8": AMPERE_ON, "nvfp4": _BLACKWELL}, _METHODS),
    # It runs any GGUF anywhere, and has no other way to take quantized weights.
    "llamacpp": ServingEngine(
        "llama.cpp",
        (EngineKernel("dense", None, tuple(TARGETS), "ggml"),),
        dict.fromkeys(("q8_0", "q4_0"), tuple(TARGETS)),
        ("gguf",),
    ),
}
