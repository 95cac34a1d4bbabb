"""onnxruntime's `MatMulNBits` on the codes and scales of an `int4` tensor."""

import onnx
import onnxruntime
import torch


def build_onnx_int4_factory(q, x):
    out_features, in_features = q.shape
    codes = (q.data.view(torch.uint8) ^ 0x88).view(out_features, -1, 64).numpy()
    constants = [
        onnx.numpy_helper.from_array(codes, "b"),
        onnx.numpy_helper.from_array(q.scales.float().flatten().numpy(), "s"),
    ]
    attributes = {"K": in_features, "N": out_features, "bits": 4, "block_size": 128}
    node = onnx.helper.make_node("MatMulNBits", ["x", "b", "s"], ["y"], domain="com.microsoft", **attributes)
    value_infos = [[onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None)] for name in "xy"]
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    model = onnx.helper.make_model(
        onnx.helper.make_graph([node], "g", *value_infos, constants), opset_imports=opsets, ir_version=10
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Each session has a thread pool, which would otherwise spin-wait on the cores that the next session needs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    serialized, feed = model.SerializeToString(), {"x": x.float().numpy()}

    def create_call():
        session = onnxruntime.InferenceSession(serialized, options, providers=["CPUExecutionProvider"])
        return lambda: torch.from_numpy(session.run(None, feed)[0])

    return create_call
