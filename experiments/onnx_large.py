"""Write a float model that is too large for one protobuf file: random 4096 x 4096 layers of 67 MB each.

python experiments/onnx_large.py FOLDER [LAYERS]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

WIDTH = 4096

if __name__ == "__main__":
    folder, layers = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 36
    folder.mkdir(parents=True, exist_ok=True)
    random, weights = np.random.default_rng(0), []
    with (folder / "large.onnx.data").open("wb") as file:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", dims=[WIDTH, WIDTH], data_type=TensorProto.FLOAT)
            weight.data_location = TensorProto.EXTERNAL
            for key, value in (("location", "large.onnx.data"), ("offset", file.tell()), ("length", 4 * WIDTH**2)):
                weight.external_data.add(key=key, value=str(value))
            file.write((random.standard_normal((WIDTH, WIDTH), np.float32) / WIDTH**0.5).tobytes())
            weights.append(weight)
    nodes = [helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"x{layer + 1}"]) for layer in range(layers)]
    first, last = (helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, ["batch", 1, WIDTH]) for i in (0, layers))
    graph = helper.make_graph(nodes, "large", [first], [last], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, folder / "large.onnx")
