#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value scaled(NodeContext& n, Value x, double factor) {
  return factor == 1 ? x : n.apply(Mul, {x, factor});
}

/// alpha a b. The bare product may overflow a 16-bit float where the result does not.
Value scaled_product(NodeContext& n, Value a, Value b) {
  const double alpha = n.real("alpha", 1);
  if (alpha == 1) return n.matmul(a, b);
  return n.cast(scaled(n, n.matmul(a, b, widened(a->dtype())), alpha), a->dtype());
}

Value gemm(NodeContext& n) {
  n.ignore("broadcast");
  const Value a = n.input(0, 2), b = n.input(1, 2), c = n.optional_input(2);
  const Value product = scaled_product(n, n.flag("transA") ? n.transpose(a) : a,
                                       n.flag("transB") ? n.transpose(b) : b);
  const double beta = n.real("beta", 1);
  if (!c || beta == 0) return product;
  return n.apply(Add, {product, n.broadcast(scaled(n, c, beta), product->shape())});
}

Value fused_matmul(NodeContext& n) {
  const auto operand = [&](int index, const std::string& letter) {
    Value x = n.input(index);
    const int last = x->rank() - 1;
    if (n.flag("transBatch" + letter)) x = n.transpose(x, joined(sequence(1, last), {0, last}));
    return n.flag("trans" + letter) && last > 0 ? n.transpose(x) : x;
  };
  return scaled_product(n, operand(0, "A"), operand(1, "B"));
}

}  // namespace

void add_matrix_operators(Domain& standard, Domain& microsoft) {
  standard.add("MatMul", 1, [](NodeContext& n) { return n.matmul(n.input(0), n.input(1)); });
  standard.add("Gemm", 1, gemm);
  microsoft.add("FusedMatMul", 1, fused_matmul);
}

}  // namespace kiln
