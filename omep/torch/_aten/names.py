"""The names by which ONNX models refer to torch's operators."""

import torch

ATEN_DOMAIN = "org.pytorch.aten"
#: What an ATen node becomes, so that ONNX Runtime has a schema for it.
CARRIER_DOMAIN, CARRIER_TYPE, CARRIER_SOURCE = "com.microsoft", "EPContext", "omep.aten"

ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
#: The operators that ``use_fused_aten_ops`` exports as ATen nodes.
FUSED_OPERATORS = (
    ATTENTION,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
    torch.ops.aten._scaled_dot_product_efficient_attention.default,
    torch.ops.aten._scaled_dot_product_efficient_attention_backward.default,
)
