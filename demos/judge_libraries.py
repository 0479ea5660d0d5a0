"""Judges the FP8 kernels of well-known libraries, each in a few lines.

pip install torch jax torchao compressed-tensors onnx onnxruntime
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import ml_dtypes
import onnx
import onnx.reference
import onnxruntime
import torch
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization import quantize as quantize_with
from compressed_tensors.quantization.utils import calculate_qparams
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import to_mx

from samebits import Quantized
from samebits.testing import Verdict, check_cast, check_cross_entropy, check_gemm, check_quantize

TYPES = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e4m3fnuz": "float8_e4m3fnuz"}
RUNNERS = {
    "ONNX's reference": onnx.reference.ReferenceEvaluator,
    "ONNX Runtime": onnxruntime.InferenceSession,
}


def pytorch_cast(format: str, x: Any) -> Any:
    return torch.from_numpy(x).to(getattr(torch, TYPES[format]))


def jax_cast(format: str, x: Any) -> Any:
    return jnp.asarray(x).astype(TYPES[format])


def ml_dtypes_cast(format: str, x: Any) -> Any:
    return x.astype(getattr(ml_dtypes, TYPES[format]))


def onnx_cast(runner: Any, format: str, saturate: int) -> Callable[[Any], Any]:
    """ONNX Runtime hands out few FP8 types, so the model also casts back."""
    to = getattr(onnx.TensorProto, TYPES[format].replace("_", "").upper())
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 25]>
        cast (float[N] x) => (float[N] y) {{
            codes = Cast<to = {to}, saturate = {saturate}>(x)
            y = Cast<to = {onnx.TensorProto.FLOAT}>(codes)
        }}""")
    session = runner(model.SerializeToString())
    return lambda x: ml_dtypes_cast(format, session.run(None, {"x": x})[0])


def torchao_mxfp8(mode: str, x: Any) -> Any:
    scale, codes = to_mx(torch.from_numpy(x), torch.float8_e4m3fn, 32, ScaleCalculationMode[mode])
    return codes, scale


def compressed_tensors(array: Any, group: int | None = None) -> Any:
    """FP8 with a scale for each row, or MXFP8 in groups of 32."""
    scheme = {"strategy": "group", "group_size": group, "scale_dtype": torch.uint8}
    how = QuantizationArgs(num_bits=8, type="float", **scheme if group else {"strategy": "channel"})
    x = torch.from_numpy(array)
    scale, zero = calculate_qparams(*x.view(len(x), -1, group or x.shape[1]).aminmax(dim=2), how)
    return quantize_with(x, scale, zero, how, dtype=torch.float8_e4m3fn), scale


def pytorch_gemm(a: Quantized, b: Quantized) -> Any:
    x, w = (torch.from_numpy(it.codes).view(torch.float8_e4m3fn) for it in (a, b))
    of_x, of_w = (torch.from_numpy(it.scale) for it in (a, b))
    return torch._scaled_mm(x, w.T, of_x, of_w, out_dtype=torch.float32)


def jax_gemm(a: Quantized, b: Quantized) -> Any:
    x, w = (jnp.asarray(it.codes).view(jnp.float8_e4m3fn) for it in (a, b))
    return jnp.matmul(x, w.T, preferred_element_type=jnp.float32) * (a.scale * b.scale)


def pytorch_loss(logits: Any, target: Any) -> Any:
    x = torch.from_numpy(logits).requires_grad_()
    loss = torch.nn.functional.cross_entropy(x, torch.from_numpy(target))
    return loss, torch.autograd.grad(loss, x)[0]


def verdicts() -> Iterator[tuple[str, str, Verdict]]:
    """Each with its library and its kernel."""
    for format in TYPES:
        for name, cast in (
            ("PyTorch", pytorch_cast),
            ("JAX", jax_cast),
            ("ml_dtypes", ml_dtypes_cast),
        ):
            yield name, f"cast to {format}", check_cast(partial(cast, format), format)
        for name, runner in RUNNERS.items():
            for saturate, overflow in enumerate(["nonsaturating", "saturate"]):
                verdict = check_cast(onnx_cast(runner, format, saturate), format, overflow)
                yield name, f"cast to {format}, saturate={saturate}", verdict
    for mode in "FLOOR", "RCEIL", "CEIL", "EVEN":
        rule = "e8m0-ceil" if mode == "RCEIL" else "e8m0-floor"
        verdict = check_quantize(partial(torchao_mxfp8, mode), "e4m3", "1x32", rule, multiple=32)
        yield "torchao", f"to_mx {mode}, against {rule}", verdict
    yield "compressed-tensors", "FP8 by rows", check_quantize(compressed_tensors, block="row")
    verdict = check_quantize(
        partial(compressed_tensors, group=32), "e4m3", "1x32", "e8m0-floor", 32
    )
    yield "compressed-tensors", "MXFP8, against e8m0-floor", verdict
    yield "PyTorch", "_scaled_mm", check_gemm(pytorch_gemm, multiple=16)
    yield "JAX", "matmul", check_gemm(jax_gemm, multiple=64, max_size=256)
    yield "PyTorch", "cross_entropy", check_cross_entropy(pytorch_loss)


if __name__ == "__main__":
    for library, kernel, verdict in verdicts():
        print(f"{library}, {kernel}\n{verdict}\n")
