import ml_dtypes
import numpy as np
import pytest
import torch

import quantmill as qm

from tests.support.helpers import assert_same_bits, assert_same_quantized, make_weights


class DlpackOnly:
    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def set_read_only(array):
    array.flags.writeable = False
    return array


def copy_misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "convert_input",
    [
        lambda x: x.numpy(),
        lambda x: x.numpy().astype(np.float64),
        lambda x: x.numpy().astype(">f4"),
        lambda x: x.flip(1).numpy()[:, ::-1],
        lambda x: set_read_only(x.numpy()),
        lambda x: copy_misaligned(x.numpy()),
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, dim=0)[::2],
        lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
        lambda x: torch._neg_view(-x),
        torch.nn.Parameter,
        DlpackOnly,
    ],
)
def test_input_type_and_layout_do_not_change_bytes(convert_input):
    x = make_weights(6, 70, dtype=torch.float32)
    assert_same_quantized(qm.quantize(convert_input(x.clone()), "int4,block=32"), qm.quantize(x, "int4,block=32"))


def test_ml_dtypes_arrays_keep_their_dtype():
    x = make_weights(4, 64)
    assert_same_quantized(qm.quantize(x.float().numpy().astype(ml_dtypes.bfloat16), "fp8"), qm.quantize(x, "fp8"))


def test_out_is_overwritten_in_place():
    out = qm.quantize(make_weights(4, 64, seed=1, dtype=torch.float32), "nvfp4")
    address, x = out.data.data_ptr(), make_weights(4, 64, scale=3)
    assert qm.quantize(x, "nvfp4", out=out) is out
    assert out.data.data_ptr() == address
    assert_same_quantized(out, qm.quantize(x, "nvfp4"))


def test_dequantize_dtype_precedence():
    q = qm.quantize(make_weights(4, 64), "int8")
    assert qm.dequantize(q).dtype == torch.bfloat16
    assert qm.dequantize(q, "float16").dtype == torch.float16
    storage = torch.zeros(64, 8)
    out = storage.T[::2]
    assert qm.dequantize(q, out=out) is out
    assert_same_bits(out, qm.dequantize(q, torch.float32))
    assert not storage[:, 1::2].any()


X = make_weights(4, 64)
Q = qm.quantize(X, "int4,block=32", backend="reference")
CONSTRUCTOR_ARGUMENTS = {"data": Q.data, "scales": Q.scales, "shape": Q.shape, "scheme": Q.scheme, "dtype": Q.dtype}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qm.quantize([1.0], "int8"), "must be a torch tensor"),
        (lambda: qm.quantize(X.int(), "int8"), "cannot quantize int32"),
        (lambda: qm.quantize(np.array(["a"]), "int8"), "has the dtype"),
        (lambda: qm.quantize(X[0, 0], "int8"), "has 0"),
        (lambda: qm.quantize(X.to("meta"), "int8"), "no dense storage"),
        (lambda: qm.quantize(X.to_sparse(), "int8"), "no dense storage"),
        (lambda: qm.quantize(X, "int8", "absmx"), "Did you mean 'absmax'"),
        (lambda: qm.quantize(X, "int8", backend="nmba"), "Did you mean 'numba'"),
        (lambda: qm.quantize(X, "int8", scales=torch.ones(4)), r"needs \[4, 1\]"),
        (lambda: qm.quantize(X, "int8", scales=-torch.ones(4, 1)), "not negative"),
        (lambda: qm.quantize(X, "q8s", scales=[[float("nan")]]), "must be finite"),
        (lambda: qm.quantize(X, "int8", global_scale=1.0), "two_level=true"),
        (lambda: qm.quantize(X, "nvfp4", scales=torch.ones(4, 4)), "scales requires global_scale"),
        (lambda: qm.quantize(X, "nvfp4", global_scale=float("inf")), "must be finite"),
        (lambda: qm.quantize(X, "int8", out=Q), "out must be a QuantizedTensor of q8s"),
        (lambda: Q.to("gpu"), "cannot use the device"),
        (lambda: qm.quantize(X, "int8", scales=[[1.0], []]), "equal lengths"),
        (lambda: qm.dequantize(X), "q must be a QuantizedTensor"),
        (lambda: qm.dequantize(Q, torch.int8), "unknown float dtype"),
        (lambda: qm.dequantize(Q, out=torch.empty(4, 63)), r"result is float32 \[4, 64\]"),
        (lambda: qm.dequantize(Q, torch.float16, out=torch.empty(4, 64)), "result is float16"),
        (lambda: qm.dequantize(Q, out=torch.empty(64).expand(4, 64)), "expanded"),
        (lambda: qm.QuantizedTensor(**CONSTRUCTOR_ARGUMENTS | {"shape": (4, 65)}), r"needs int32 \[4, 9\]"),
        (lambda: qm.QuantizedTensor(**CONSTRUCTOR_ARGUMENTS | {"shape": (4, -64)}), "non-negative"),
        (lambda: qm.QuantizedTensor(**CONSTRUCTOR_ARGUMENTS | {"scales": Q.scales.float()}), "needs bfloat16"),
        (lambda: qm.QuantizedTensor(**CONSTRUCTOR_ARGUMENTS, global_scale=torch.tensor(1.0)), "has no global_scale"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(qm.QuantmillError, match=message):
        call()


def test_buffer_resized_after_construction_is_rejected():
    q = qm.quantize(X, "int8")
    q.data.resize_(1, 1)
    with pytest.raises(qm.QuantmillError, match=r"data is int32 \[1, 1\]"):
        qm.dequantize(q)


@pytest.mark.parametrize(
    ("scale", "raw_scales", "expected"),
    [
        ("f16", [0, 1e-9, 1.0001, 1e9], [0, 2**-24, 1 + 2**-10, 65504]),
        ("ue4m3", [-0.0, 0.003, 17, 449], [0, 2**-8, 18, 448]),
        ("ue8m0", [0, 2**-127, 1.1 * 2**-127, 3], [2**-127, 2**-127, 2**-126, 4]),
        ("bf16", [2**-140, 1.001, 1e300, 1], [2**-133, 1 + 2**-7, torch.finfo(torch.bfloat16).max, 1]),
    ],
)
def test_round_up(scale, raw_scales, expected):
    result = qm.round_up(np.array(raw_scales).reshape(2, 2), scale)
    assert result.dtype == qm.quantize(X, f"q8s,scale={scale}").scales.dtype
    assert result.float().flatten().tolist() == expected


@pytest.mark.parametrize(
    "call", [lambda: Q.permute(0), lambda: Q.permute(1, 1), lambda: Q.transpose(0, 2), lambda: qm.round_up(-1.0, "f16")]
)
def test_invalid_axes_and_scales_are_rejected(call):
    with pytest.raises(qm.QuantmillError, match=r"each of the 2 axes once|has no axis 2|not negative"):
        call()
