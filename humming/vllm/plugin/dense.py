"""Kernel classes for dense layers. vLLM knows them by their bases, and by "humming" in their names."""

from typing import Any

from vllm import envs
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.utils import humming as theirs
from vllm.model_executor.layers.quantization.utils.humming import schema
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8DynamicTokenSym
from vllm.model_executor.utils import replace_parameter
from vllm.platforms import PlatformEnum, current_platform
from vllm.utils.humming import create_humming_locks

from humming.config import ACTIVATION_GROUP_SIZES
from humming.vllm.inputs import HummingInputSchema
from humming.vllm.plugin import install_fusion
from humming.vllm.weights import HummingWeightSchema


def register() -> None:
    """Our classes go before their bases in vLLM's lists. `register_linear_kernel` would put them last."""
    for table, ours in (
        (linear._POSSIBLE_FP8_KERNELS, HummingFp8Kernel),
        (linear._POSSIBLE_FP8_BLOCK_KERNELS, HummingFp8Kernel),
        (linear._POSSIBLE_INT8_KERNELS, HummingInt8Kernel),
        (linear._POSSIBLE_KERNELS, HummingLinearKernel),
        (linear._POSSIBLE_NVFP4_KERNELS, HummingNvFp4LinearKernel),
        (linear._POSSIBLE_MXFP4_KERNELS, HummingMxFp4LinearKernel),
        (linear._POSSIBLE_MXFP8_KERNELS, HummingMxfp8LinearKernel),
    ):
        kernels = table[PlatformEnum.CUDA]
        if ours not in kernels:
            kernels.insert(kernels.index(ours.__bases__[-1]), ours)
        linear._LINEAR_BACKEND_KERNEL_MAP["humming"].add(ours)


class WithFusion:
    """Asks for the compiler pass, which then serves all of the model's layers."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        install_fusion()


# These keep the names of their bases, by which VLLM_DISABLED_KERNELS knows them.
class HummingLinearKernel(WithFusion, linear.HummingLinearKernel):
    pass


class HummingNvFp4LinearKernel(WithFusion, linear.HummingNvFp4LinearKernel):
    pass


class HummingMxFp4LinearKernel(WithFusion, linear.HummingMxFp4LinearKernel):
    pass


class HummingMxfp8LinearKernel(WithFusion, linear.HummingMxfp8LinearKernel):
    pass


class HummingInt8Kernel(WithFusion, linear.HummingInt8ScaledMMLinearKernel):
    """The base class gives the weight new storage at each load, which a graph captured before a reload cannot see."""

    def process_weights_after_loading(self, layer: Any) -> None:
        weight = getattr(layer, self.layer_param_names[0])
        loaded = weight.data
        super().process_weights_after_loading(layer)
        packed, weight.data = weight.data, loaded
        replace_parameter(layer, "weight", packed)


class HummingFp8Kernel(WithFusion, linear.HummingFP8ScaledMMLinearKernel):
    """Runs FP8 activations, where the base class always asks for 16 bits."""

    @classmethod
    def executed_activation_key(cls, activation_quant_key: QuantKey | None) -> QuantKey | None:
        """A scale for the whole tensor becomes one for each token. A static one would round MLA's identity matrix."""
        if activation_quant_key is None or not current_platform.has_device_capability(89):
            return None
        groups = activation_quant_key.scale.group_shape
        if not groups.is_per_group():
            return kFp8DynamicTokenSym
        return activation_quant_key if groups.col in ACTIVATION_GROUP_SIZES else None

    def process_weights_after_loading(self, layer: Any) -> None:
        tile = self.config.weight_quant_key.scale.group_shape
        weights: dict[str, Any] = {"quant_method": "humming", "dtype": "float8e4m3"}
        if min(tile) > 0:  # -1 stands for all rows or columns
            weights |= {"group_size": tile.col, "group_size_n": tile.row}
        scale = "weight_scale_inv" if hasattr(layer, "weight_scale_inv") else "weight_scale"
        inputs = self._inputs(getattr(layer, "prefix", ""))
        # With fallback allowed, vLLM would also take 16 bits wherever there are groups.
        fallback = not inputs.is_compatible_with(HummingWeightSchema.from_config(weights), layer.params_dtype)

        theirs.convert_linear_layer_to_humming_standard(layer, {"weight": "weight", "weight_scale": scale})
        self.layer_config = theirs.prepare_humming_linear_layer_config(
            layer, weights, input_schema=inputs, allow_input_schema_fallback=fallback
        )
        self.compute_config = theirs.get_humming_linear_compute_config()
        self.locks = create_humming_locks(layer.weight.device)

        # vLLM reads this flag only when MLA wants a layer's weights. If it is set, vLLM multiplies an identity matrix
        # by the layer. If not, it takes the packed tensors for plain FP8.
        if hasattr(layer.quant_method, "use_deep_gemm"):
            layer.quant_method.use_deep_gemm = True

    def _inputs(self, prefix: str) -> HummingInputSchema:
        variable = envs.VLLM_HUMMING_INPUT_QUANT_CONFIG or {}
        if not schema.humming_is_layer_skipped(variable, prefix):
            return HummingInputSchema.from_config(schema.resolve_humming_layer_config(variable, prefix))
        return theirs.quant_key_to_input_schema(self.executed_activation_key(self.config.activation_quant_key))
