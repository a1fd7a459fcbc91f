"""What TensorRT 10 takes, by the table in docs/operators.md of onnx/onnx-tensorrt. TensorRT itself is not run.

Only the operators that our files use are listed. Loop, If, NonZero, the scatters and CumSum are left out on purpose.
"""

import onnx

FLOATS, BOOLS = {"FLOAT"}, {"BOOL"}
NUMBERS = FLOATS | {"INT32", "INT64"}
OPERATORS = [
    (FLOATS, "Atan AveragePool BatchNormalization Clip Conv Exp Gemm GlobalAveragePool HardSigmoid HardSwish"),
    (FLOATS, "InstanceNormalization LeakyRelu MatMul MaxPool Pow Resize Sigmoid Softmax Sqrt"),
    (NUMBERS, "Abs Add ArgMax Div Equal Greater GreaterOrEqual Less Max Min Mod Mul Pad Relu Sub TopK"),
    (NUMBERS, "ReduceMax ReduceMin ReduceProd ReduceSum"),
    (NUMBERS | BOOLS, "Cast Concat Expand Flatten Gather GatherElements Identity Reshape Slice Split Squeeze"),
    (NUMBERS | BOOLS, "Transpose Unsqueeze Where"),
    (BOOLS, "And Not Or"),
]
TYPES = {operator: types for types, operators in OPERATORS for operator in operators.split()}
CONSTANT_INPUT = {"ReduceSum": 1, "Slice": 3, "Squeeze": 1, "Unsqueeze": 1, "Pad": 3}  # the place of `axes`
ATTRIBUTES = {
    ("Resize", "mode"): (b"nearest", b"linear"),
    ("Resize", "coordinate_transformation_mode"): (
        b"half_pixel",
        b"pytorch_half_pixel",
        b"asymmetric",
        b"align_corners",
    ),
    ("Resize", "antialias"): (0,),
    ("TopK", "sorted"): (1,),
    ("MaxPool", "dilations"): ([1, 1],),
    ("AveragePool", "dilations"): ([1, 1],),
}


def assert_tensorrt_takes(contents):
    """And that every tensor's shape is fixed."""
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(contents), strict_mode=True)
    graph = model.graph
    [opset] = model.opset_import
    assert opset.domain == "" and 9 <= opset.version <= 20
    constants = {each.name: each for each in graph.initializer}
    tensors = {each.name: each.type.tensor_type for each in (*graph.input, *graph.value_info, *graph.output)}
    codes = {name: each.elem_type for name, each in tensors.items()} | {n: c.data_type for n, c in constants.items()}
    types = {name: onnx.TensorProto.DataType.Name(code) for name, code in codes.items()}
    assert set(types.values()) <= NUMBERS | BOOLS
    for node in graph.node:
        operator = node.op_type
        assert types[node.input[operator == "Where"]] in TYPES[operator], node
        assert all(side.dim_value > 0 for name in node.output for side in tensors[name].shape.dim), node
        for attribute in node.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            assert value in ATTRIBUTES.get((operator, attribute.name), [value]), node
        if operator in CONSTANT_INPUT:
            assert set(node.input[CONSTANT_INPUT[operator] :][:1]) <= {"", *constants}, node
        if operator == "TopK":
            assert onnx.numpy_helper.to_array(constants[node.input[1]]) < 3840
        if operator == "MaxPool":
            assert len(node.output) == 1
