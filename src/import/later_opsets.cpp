// Which operators are taken at an opset that is newer than this release.
//
// An opset can change what an operator means, with no sign in the node: opset 13 moved Softmax's
// default axis, and opset 29 changed HammingWindow's coefficients. So only operators are taken
// whose result follows from arithmetic or indexing alone, with no convention left to revise. Later
// opsets have only ever given such an operator more types, attributes and inputs, and one that is
// not known is refused as at any opset.

#include <array>

#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

// clang-format off
constexpr auto kSettledOperators = std::to_array<std::string_view>({
    // Functions of each element.
    "Abs", "Acos", "Acosh", "Add", "And", "Asin", "Asinh", "Atan", "Atanh", "BitwiseAnd",
    "BitwiseNot", "BitwiseOr", "BitwiseXor", "Cast", "CastLike", "Ceil", "Clip", "Cos", "Cosh",
    "Div", "Equal", "Erf", "Exp", "Expm1", "Floor", "Gelu", "Greater", "GreaterOrEqual",
    "HardSwish", "IsInf", "IsNaN", "LeakyRelu", "Less", "LessOrEqual", "Log", "Log1p", "Max",
    "Mean", "Min", "Mish", "Mul", "Neg", "Not", "Or", "Pow", "PRelu", "Reciprocal", "Relu", "Round",
    "Sigmoid", "Sign", "Sin", "Sinh", "Softplus", "Softsign", "Sqrt", "Sub", "Sum", "Tan", "Tanh",
    "Where", "Xor",
    // Sums and products.
    "Conv", "CumProd", "CumSum", "Einsum", "Gemm", "GlobalAveragePool", "GlobalMaxPool",
    "LayerNormalization", "MatMul", "ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin",
    "ReduceProd", "ReduceSum", "ReduceSumSquare", "RMSNormalization",
    // Shapes and indexing.
    "Concat", "Constant", "ConstantOfShape", "Expand", "Flatten", "Gather", "GatherElements",
    "GatherND", "Identity", "NonZero", "Range", "Reshape", "Shape", "Size", "Slice", "Squeeze",
    "Tile", "Transpose", "Trilu", "Unsqueeze",
    // Control flow.
    "If", "Loop"});
// clang-format on

}  // namespace

bool is_meaning_known(std::string_view name, int64_t opset) {
  return opset <= kNewestOpset || contains(kSettledOperators, name);
}

}  // namespace kiln
