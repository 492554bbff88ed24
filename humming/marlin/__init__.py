"""Marlin's calls on Humming's kernels: the original package's, and those of vLLM, SGLang, TGI and GPTQModel."""

from humming.marlin.calls import (
    gptq_marlin_gemm_v1,
    gptq_marlin_gemm_v2,
    gptq_marlin_gemm_v3,
    gptq_marlin_gemm_v4,
    marlin_gemm,
    moe_wna16_marlin_gemm,
)
from humming.marlin.helpers import (
    awq_to_marlin_zero_points,
    fp8_fused_exponent_bias_into_scales,
    marlin_make_workspace_new,
    marlin_moe_permute_scales,
    marlin_permute_bias,
    marlin_permute_scales,
    marlin_zero_points,
    moe_awq_to_marlin_zero_points,
    mxfp4_marlin_process_scales,
    nvfp4_marlin_process_global_scale,
    nvfp4_marlin_process_scales,
)
from humming.marlin.original import Layer, mul, replace_linear
from humming.marlin.repack import (
    awq_marlin_moe_repack,
    awq_marlin_repack,
    gptq_marlin_moe_repack,
    gptq_marlin_repack,
    gptq_marlin_repack_v1,
)
from humming.standard.marlin import scalar_types

__all__ = [
    "Layer",
    "awq_marlin_moe_repack",
    "awq_marlin_repack",
    "awq_to_marlin_zero_points",
    "fp8_fused_exponent_bias_into_scales",
    "gptq_marlin_gemm_v1",
    "gptq_marlin_gemm_v2",
    "gptq_marlin_gemm_v3",
    "gptq_marlin_gemm_v4",
    "gptq_marlin_moe_repack",
    "gptq_marlin_repack",
    "gptq_marlin_repack_v1",
    "marlin_gemm",
    "marlin_make_workspace_new",
    "marlin_moe_permute_scales",
    "marlin_permute_bias",
    "marlin_permute_scales",
    "marlin_zero_points",
    "moe_awq_to_marlin_zero_points",
    "moe_wna16_marlin_gemm",
    "mul",
    "mxfp4_marlin_process_scales",
    "nvfp4_marlin_process_global_scale",
    "nvfp4_marlin_process_scales",
    "replace_linear",
    "scalar_types",
]
