"""CUDA's autocast for tensors that are really on the CPU. The lists and rules are those of ATen/autocast_mode.h."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from oomkit.memory import internals
from oomkit.memory.internals import OpOverload
from oomkit.memory.records.operators import Args, tensors_in
from oomkit.memory.tracing.tracer import Tracer
from oomkit.support.patches import Patches, pass_on

LISTS = {
    "LOWER_PRECISION_FP": """
        _convolution _convolution.deprecated conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d.input
        conv_transpose3d.input convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear addbmm
        baddbmm bmm chain_matmul linalg_multi_dot _thnn_fused_lstm_cell _thnn_fused_gru_cell lstm_cell gru_cell
        rnn_tanh_cell rnn_relu_cell _scaled_dot_product_flash_attention scaled_dot_product_attention""",
    "FP32": """
        acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
        pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm frobenius_norm.dim
        nuclear_norm nuclear_norm.dim cosine_similarity poisson_nll_loss cosine_embedding_loss nll_loss nll_loss2d
        hinge_embedding_loss kl_div l1_loss smooth_l1_loss huber_loss mse_loss margin_ranking_loss
        multilabel_margin_loss soft_margin_loss triplet_margin_loss multi_margin_loss
        binary_cross_entropy_with_logits dist pdist cdist renorm logsumexp upsample_nearest1d upsample_nearest2d
        upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
        upsample_linear1d upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
        _upsample_bicubic2d_aa""",
    "FP32_SET_OPT_DTYPE": """
        prod prod.dim_int softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord sum sum.dim_IntList""",
    "PROMOTE": "addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot scatter_add",
}


class Autocast:
    """CUDA's autocast, applied to tensors on the emulated card."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._cache: dict[int, tuple[Tensor, Tensor]] = {}  # each weight and its cast, until autocast ends

    def install(self, patches: Patches, library: torch.library.Library) -> None:
        """Replace autocast's kernel of each listed operator, and send every tensor through those."""
        for policy, names in LISTS.items():
            for full_name in names.split():
                name, _, overload = full_name.partition(".")
                call = getattr(getattr(torch.ops.aten, name), overload or "default")
                if internals.has_kernel(call, "AutocastCUDA"):  # an older torch has shorter lists
                    library.impl(call, partial(self._run, call, policy), "AutocastCUDA")
        clear = torch.clear_autocast_cache

        def clear_both() -> None:
            self._cache.clear()
            clear()

        patches.set(torch, "clear_autocast_cache", clear_both)
        patches.enter_context(internals.through_cuda_autocast())

    def _run(self, call: OpOverload, policy: str, *args: Any, **kwargs: Any) -> Any:
        with internals.below_cuda_autocast(), internals.no_function_modes():
            if policy == "FP32_SET_OPT_DTYPE":
                names_dtype = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
                if self._eligible(args[0]) and not names_dtype:
                    kwargs["dtype"] = torch.float32
                return pass_on(call, *args, **kwargs)
            dtype = torch.get_autocast_dtype("cuda")
            if policy == "FP32" or (policy == "PROMOTE" and self._has_float32(args)):
                dtype = torch.float32
            # From right to left, as the compiler evaluates the arguments.
            cast_args = [self.cast(value, dtype) for value in reversed(args)]
            cast_args.reverse()
            return pass_on(call, *cast_args, **kwargs)

    def _eligible(self, value: Any) -> bool:
        """Tell whether autocast applies: to a float tensor on the card, unless it is float64."""
        is_float = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return is_float and self._tracer.storages.counts(value)

    def _has_float32(self, args: Args) -> bool:
        return any(self._eligible(tensor) and tensor.dtype == torch.float32 for tensor in tensors_in(args))

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        """Cast an argument as `cached_cast` does, which keeps the half-precision copy of each trainable weight."""
        if isinstance(value, list):
            return [self.cast(entry, dtype) for entry in value]
        if not self._eligible(value) or value.dtype == dtype:
            return value
        is_weight = value.requires_grad and value.is_leaf and internals.base_of(value) is value
        caching = torch.is_autocast_cache_enabled() and not torch.is_inference_mode_enabled()
        if not (caching and is_weight and value.dtype == torch.float32):
            return value.to(dtype)
        if id(value) not in self._cache:
            with self._tracer.gradients_for_later():  # the copy may be used again where gradients are on
                self._cache[id(value)] = value, value.to(dtype)
        return self._cache[id(value)][1]
