// MatMul, Gemm and Det, and com.microsoft's fused forms of them and its Inverse.

#include "import/ops/nn/activations.h"
#include "import/ops/nn/grouped_matmul.h"
#include "import/registry.h"
#include "ir/argmax.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

Value scaled(NodeContext& n, Value x, double factor) {
  if (factor == 1) return x;
  return (n(x).as(is_float(x->dtype()) ? x->dtype() : DType::F64) * factor).as(x->dtype());
}

/// alpha a b. The bare product may overflow a 16-bit float where the result does not.
Value scaled_product(NodeContext& n, Value a, Value b) {
  const double alpha = n.real("alpha", 1);
  if (alpha == 1) return n.matmul(a, b);
  return n.cast(scaled(n, n.matmul(a, b, widened(a->dtype())), alpha), a->dtype());
}

Value plain_matmul(NodeContext& n) {
  const Value a = n.input(0), b = n.input(1), grouped = as_grouped_matmul(n, a, b);
  return grouped ? grouped : n.matmul(a, b);
}

Value gemm(NodeContext& n) {
  n.ignore("broadcast");
  const Value a = n.opset() < 29 ? n.input(0, 2) : n.input(0), b = n.input(1, 2),
              c = n.optional_input(2);
  const Value product = scaled_product(n, n.flag("transA") && a->rank() > 1 ? n.transpose(a) : a,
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

Value fused_gemm(NodeContext& n) {
  std::vector<float> attributes;
  for (const char* name : {"activation_alpha", "activation_beta", "activation_gamma"}) {
    if (const auto value = n.find<float>(name)) attributes.push_back(*value);
  }
  const auto name = n.find<std::string>("activation");
  return name ? activate(n(gemm(n)), *name, attributes) : gemm(n);
}

Value gemm_gelu(NodeContext& n) {
  const Formula y = n(n.matmul(n.input(0), n.input(1)));
  return (n.has_input(2) ? y + n.input(2, 1) : y).map(GeluTanh);
}

/// The input as [count, order, order], with a fixed order.
Formula square_matrices(NodeContext& n) {
  const int rows = to_axis(-2, n[0]->rank());
  n.require(Check::Equal, n[0]->dim(-2), n[0]->dim(-1), "the matrices must be square");
  const int64_t order = n.fixed(n[0]->dim(-1));
  if (order > 1024) reject("matrices of more than 1024 rows are not supported");
  return n[0].wide().reshape({product(sublist(n[0]->shape(), 0, rows)), order, order});
}

/// The row of each matrix whose first element is the largest of the first `rows`, and its number.
std::pair<Formula, Formula> pivot_row(NodeContext& n, const Formula& m, int64_t rows) {
  const Formula best = find_extreme(n, m.slice(1, 0, rows).slice(2, 0, 1).map(Abs), 1, true, false);
  return {n(n.gather(m, {0, op::Gather::kIndexed, 2}, {best}, {m->dim(0), 1, m->dim(2)})), best};
}

/// By Gauss-Jordan elimination beside an identity. Each step drops the column that it has cleared,
/// and moves its pivot's row to the end.
Value inverse(NodeContext& n) {
  Formula m = square_matrices(n);
  const int64_t order = m->dim(1).offset();
  const Formula identity = n.along(m->shape(), 1).equals(n.along(m->shape(), 2)).as(m->dtype());
  m = n(n.concat({m, identity.broadcast(m->shape())}, 2));
  for (int64_t left = order; left > 0; --left) {
    const auto [top, best] = pivot_row(n, m, left);
    const Formula scaled = top.slice(2, 1, m->dim(2) - 1) / top.slice(2, 0, 1);
    const Formula others =
        n.along(m->shape(), 1).equals(best).choose(m.slice(1, 0, 1), m).slice(1, 1, order - 1);
    m = n(
        n.concat({others.slice(2, 1, m->dim(2) - 1) - others.slice(2, 0, 1) * scaled, scaled}, 1));
  }
  return m.reshape(n[0]->shape()).as(n[0]->dtype());
}

/// By elimination, with the largest pivot of each column.
Value determinant(NodeContext& n) {
  Formula m = square_matrices(n), result = m.like(1).broadcast({m->dim(0), 1, 1});
  for (int64_t size = m->dim(1).offset(); size > 0; --size) {
    const auto [top, best] = pivot_row(n, m, size);
    const Formula pivot = top.slice(2, 0, 1);
    const Formula others =
        n.along(m->shape(), 1).equals(best).choose(m.slice(1, 0, 1), m).slice(1, 1, size - 1);
    result = result * best.equals(0).choose(pivot, -pivot);
    m = others.slice(2, 1, size - 1) -
        pivot.equals(0).choose(0, others.slice(2, 0, 1) / pivot) * top.slice(2, 1, size - 1);
  }
  return result.reshape(sublist(n[0]->shape(), 0, n[0]->rank() - 2)).as(n[0]->dtype());
}

const Registration kMatmulOperators([](Domains& to) {
  to.standard.add("MatMul", 1, plain_matmul);
  to.standard.add("Gemm", 1, gemm);
  to.microsoft.add("FusedMatMul", 1, fused_matmul);
  to.standard.add("Det", 11, determinant);
  to.standard.limit("Det", "Each order, of up to 1024, is compiled apart");
  to.microsoft.add("Inverse", 1, inverse);
  to.microsoft.limit("Inverse", "Each order, of up to 1024, is compiled apart");
  to.microsoft.add("FusedGemm", 1, fused_gemm);
  to.microsoft.add("TransposeMatMul", 1, fused_matmul);
  to.microsoft.add("GemmFastGelu", 1, gemm_gelu);
});

}  // namespace
}  // namespace kiln
