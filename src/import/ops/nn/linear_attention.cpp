// LinearAttention, both the standard one and com.microsoft's, and its GatedDeltaNet and
// LinearAttentionGate.

#include <cmath>

#include "import/ops/nn/activations.h"
#include "import/registry.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

using enum ScalarOp;

/// The operands of an op::LinearAttention, in any type of floats. The decay is a logarithm. The
/// last three may be null.
struct Recurrence {
  Value q, k, v;
  Value log_decay = nullptr, beta = nullptr, state = nullptr;

  /// The outputs [B, T, heads, V] and the last state, both wide.
  std::pair<Formula, Formula> run(NodeContext& n) const {
    constexpr int64_t kLongestKey = 1024;
    if (!is_float(q->dtype())) reject("expected floating-point data, found {}", q->dtype());
    const DType dtype = widened(q->dtype());
    const Dim batch = q->dim(0), length = q->dim(1);
    const int64_t depth = n.fixed(q->dim(3)), heads = n.fixed(v->dim(2)),
                  width = n.fixed(v->dim(3)), queries = n.fixed(q->dim(2)),
                  keys = n.fixed(k->dim(2)), outputs = std::max(queries, heads);
    if (std::min({depth, heads, width, queries, keys}) < 1 || depth > kLongestKey)
      reject("heads must not be empty, and a key must have at most {} elements", kLongestKey);
    if (heads % keys != 0 || outputs % heads != 0 || outputs % queries != 0)
      reject("{} query heads, {} key heads and {} value heads cannot share", queries, keys, heads);
    const auto operand = [&](Value x, const Shape& shape, double otherwise) {
      if (!x) return n.splat({dtype, shape}, otherwise);
      return n.cast(n.conform(x, shape, "the inputs must agree on their tokens and heads"), dtype);
    };
    const Dim decays = log_decay && log_decay->dim(3) != 1 ? depth : 1;
    const Values operands = {operand(q, {batch, length, queries, depth}, 0),
                             operand(k, {batch, length, keys, depth}, 0),
                             operand(v, {batch, length, heads, width}, 0),
                             n.apply(Exp, {operand(log_decay, {batch, length, heads, decays}, 0)}),
                             operand(beta ? n.broadcast(beta, {batch, length, heads}) : nullptr,
                                     {batch, length, heads}, 1),
                             operand(state, {batch, heads, depth, width}, 0)};
    const Dim state_rows = batch * heads * depth, output_rows = batch * length * outputs;
    const Formula both = n(n.add(op::LinearAttention{beta != nullptr}, operands,
                                 {dtype, {state_rows + output_rows, width}}));
    return {both.slice(0, state_rows, output_rows).reshape({batch, length, outputs, width}),
            both.slice(0, 0, state_rows).reshape({batch, heads, depth, width})};
  }

  /// The state after each token, [B, T, heads, K, V]. Its rows are the outputs for unit queries.
  Formula trajectory(NodeContext& n) const {
    const Dim heads = v->dim(2), depth = q->dim(3);
    const Shape shape = {q->dim(0), q->dim(1), heads * depth, depth};
    Recurrence probing = *this;
    probing.q =
        (n.along(shape, 2) % depth).equals(n.along(shape, 3)).as(q->dtype()).broadcast(shape);
    return probing.run(n).first.reshape({q->dim(0), q->dim(1), heads, depth, v->dim(3)});
  }
};

/// Refuses a node whose decay and beta are not those that its rule needs.
void check_update_rule(NodeContext& n, int decay, int beta) {
  n.ignore("chunk_size");
  const std::string rule = n.choice("update_rule", {"gated_delta", "linear", "gated", "delta"});
  const bool is_gated = rule.starts_with("gated"), is_delta = rule.ends_with("delta");
  if (is_gated != n.has_input(decay) || is_delta != n.has_input(beta))
    reject("the rule '{}' takes {} decay and {} beta", rule, is_gated ? "a" : "no",
           is_delta ? "a" : "no");
}

double scale_of_outputs(NodeContext& n, const Dim& depth) {
  const double scale = n.real("scale", 0);
  return scale != 0 ? scale : 1 / std::sqrt(static_cast<double>(n.fixed(depth)));
}

/// Its last axis as `heads` equal parts.
Formula in_heads(NodeContext& n, Value x, const Dim& heads) {
  const Dim width = n.fixed(x->dim(-1));
  const Dim size = n.divide_evenly(width, heads, "the number of heads must divide the width");
  return n(x).reshape(joined(sublist(x->shape(), 0, x->rank() - 1), {heads, size}));
}

Outputs linear_attention(NodeContext& n) {
  enum : uint8_t { kQ, kK, kV, kState, kDecay, kBeta };
  check_update_rule(n, kDecay, kBeta);
  n.only("state_window", 0);
  const int64_t stated = n.integer("v_num_heads", 0), shared = n.positive("kv_num_heads"),
                heads = stated == 0 ? shared : n.positive("v_num_heads");
  const Value q = in_heads(n, n.input(kQ, 3), n.positive("q_num_heads"));
  if (n.fixed(q->dim(3)) == 0) reject("heads must not be empty");
  // com.microsoft's counts the heads of the state, and its keys may have fewer.
  const Dim keys = n.node().domain.empty()
                       ? shared
                       : n.divide_evenly(n.fixed(n.input(kK, 3)->dim(2)), q->dim(3),
                                         "the keys must have whole heads");
  const Recurrence recurrence{
      .q = q,
      .k = in_heads(n, n.input(kK, 3), keys),
      .v = in_heads(n, n.input(kV, 3), heads),
      .log_decay = n.has_input(kDecay) ? Value(in_heads(n, n.input(kDecay, 3), heads)) : nullptr,
      .beta = n.optional_input(kBeta),
      .state = n.optional_input(kState)};
  const auto [y, state] = recurrence.run(n);
  const DType state_type = (recurrence.state ? recurrence.state : q)->dtype();
  return Values{(y * scale_of_outputs(n, q->dim(3)))
                    .reshape({y->dim(0), y->dim(1), y->dim(2) * y->dim(3)})
                    .as(q->dtype()),
                state.as(state_type),
                n.wants_output(2) ? Value(recurrence.trajectory(n).as(state_type)) : nullptr};
}

class GatedDeltaNet {
 public:
  explicit GatedDeltaNet(NodeContext& n)
      : n_(n), token_axes_(n[kQ]->rank() - (n.has_input(kK) ? 2 : 1)) {
    if (token_axes_ != 1 && token_axes_ != 2) reject("the tokens must have one axis or two");
    if (n.has_input(kStarts)) reject("'cu_seqlens' is not supported");
    check_update_rule(n, kDecay, kBeta);
    n.only("state_update_capacity", 0);
    const Dim batch = token_axes_ == 2 ? n[kQ]->dim(0) : n.input(kState, 4)->dim(0);
    tokens_ = {batch, token_axes_ == 2 ? n[kQ]->dim(1)
                                       : n.divide_evenly(n[kQ]->dim(0), batch,
                                                         "the sequences must be equally long")};
  }

  Outputs run() const {
    Recurrence recurrence =
        n_.has_input(kK) ? Recurrence{by_token(kQ, 2), by_token(kK, 2), by_token(kV, 2)} : unpack();
    if (n_.flag("qk_l2_norm")) {
      recurrence.q = unit_length(n_(recurrence.q));
      recurrence.k = unit_length(n_(recurrence.k));
    }
    recurrence.log_decay = log_decay(recurrence.v->dim(2));
    const bool squashes_beta = n_.choice("beta_activation", {"none", "sigmoid"}) == "sigmoid";
    if (n_.has_input(kBeta)) {
      const Formula beta = by_token(kBeta, 1).wide();
      recurrence.beta = squashes_beta ? beta.map(Sigmoid) : beta;
    }
    // This operator's states are [V, K].
    if (n_.has_input(kState)) recurrence.state = n_.transpose(n_.input(kState, 4));
    const auto [y, state] = recurrence.run(n_);
    const Shape shape = joined(sublist(n_[kQ]->shape(), 0, token_axes_), {y->dim(2), y->dim(3)});
    return Values{(y * scale_of_outputs(n_, state->dim(2))).reshape(shape).as(n_[kQ]->dtype()),
                  n_.transpose(state), n_.splat({DType::F32, {tokens_[0], 0}}, 0)};
  }

 private:
  enum : uint8_t { kQ, kK, kV, kStarts, kDecay, kBeta, kState, kLogRate, kBias };

  /// As [B, T] and so many more axes.
  Formula by_token(int index, int more_axes) const {
    const Formula x = n_(n_.input(index, token_axes_ + more_axes));
    return x.reshape(joined(tokens_, sublist(x->shape(), token_axes_, x->rank())));
  }

  /// The state tells how to divide the first input.
  Recurrence unpack() const {
    const Value state = n_.input(kState, 4);
    const Formula all = by_token(kQ, 1);
    const Dim depth = n_.fixed(state->dim(3)), values = n_.fixed(state->dim(1) * state->dim(2)),
              width = n_.fixed(all->dim(2));
    n_.require(Check::AtMost, values + 1, width, "the packed input must be wider than its values");
    n_.require(Check::AtMost, 1, minimum(depth, values), "heads must not be empty");
    const Dim heads = n_.divide_evenly(width - values, 2 * depth, "the keys must have whole heads"),
              keys = heads * depth;
    return {in_heads(n_, all.slice(2, 0, keys), heads),
            in_heads(n_, all.slice(2, keys, keys), heads),
            in_heads(n_, all.slice(2, 2 * keys, values), state->dim(1))};
  }

  std::string gate() const {
    return n_.choice("gate_activation", {"none", "softplus", "qwen", "sigmoid", "kda"});
  }
  /// Whether it is Kimi Delta Attention's.
  bool has_bounded_gate() const { return gate() == "sigmoid" || gate() == "kda"; }

  Formula unit_length(const Formula& narrow) const {
    // The schema names no epsilon. These are those of ONNX Runtime's kernel.
    const double epsilon = has_bounded_gate() ? 1e-6 : 1e-12;
    const Formula x = narrow.wide();
    return x * ((x * x).reduce(Reducer::Sum, {3}) + epsilon).map(Rsqrt);
  }

  /// Null if there is none.
  Value log_decay(const Dim& heads) const {
    const bool is_plain = gate() == "none";
    const double lowest = n_.real("gate_lower_bound", -5);
    if (!n_.has_input(kDecay)) return nullptr;
    const bool is_scalar = n_[kDecay]->rank() == token_axes_ + 1;
    Formula x = (is_scalar ? by_token(kDecay, 1).unsqueeze({3}) : by_token(kDecay, 2)).wide();
    if (is_plain) return x;
    const auto by_head = [&](int index) {
      return in_heads(n_, n_[index].reshape({n_[index]->type.count()}), heads).as(x->dtype());
    };
    if (n_.has_input(kBias)) x = x + by_head(kBias);
    const Formula rate = by_head(kLogRate).map(Exp);
    if (has_bounded_gate()) return (rate * x).map(Sigmoid) * lowest;
    return -rate * activate(x, "Softplus", {});
  }

  NodeContext& n_;
  int token_axes_;
  Shape tokens_;
};

Outputs linear_attention_gate(NodeContext& n) {
  const Formula x = n[0].wide();
  const auto by_head = [&](int index) {
    return n(n.conform(n[index], {x->dim(to_axis(-1, x->rank()))},
                       "there must be a value for each head"))
        .as(x->dtype());
  };
  return Values{(by_head(2) * activate(x + by_head(1), "Softplus", {})).as(n[0]->dtype()),
                n.has_input(3) ? Value(n[3].map(Sigmoid)) : nullptr};
}

const Registration kLinearAttentionOperators([](Domains& to) {
  to.standard.add("LinearAttention", 27, linear_attention);
  to.microsoft.add("LinearAttention", 1, linear_attention);
  to.microsoft.limit("LinearAttention", "`state_window` is refused");
  to.microsoft.add("GatedDeltaNet", 1, [](NodeContext& n) { return GatedDeltaNet(n).run(); });
  to.microsoft.limit("GatedDeltaNet", "`cu_seqlens` and `state_update_capacity` are refused");
  to.microsoft.add("LinearAttentionGate", 1, linear_attention_gate);
});

}  // namespace
}  // namespace kiln
