#include <algorithm>
#include <cfloat>
#include <cmath>

#include "import/registry.h"
#include "support/text.h"

namespace graphkiln {
namespace {

using enum ScalarOp;

int64_t head_count(NodeContext& n, std::string_view name) {
  const auto heads = n.get<int64_t>(name);
  if (heads < 1) reject("'{}' must be positive, found {}", name, heads);
  return heads;
}

/// [B, S, heads * D] as [B, heads, S, D].
Value split_heads(NodeContext& n, Value x, int64_t heads) {
  const Dim depth = n.divide_evenly(x->dim(2), heads, "the heads must divide the hidden size");
  return n.transpose(n.reshape(x, {x->dim(0), x->dim(1), heads, depth}), {0, 2, 1, 3});
}

/// [B, S, heads, D] as [B, S, heads * D].
Value join_heads(NodeContext& n, Value x) {
  return n.reshape(x, {x->dim(0), x->dim(1), x->dim(2) * x->dim(3)});
}

double scale_for(NodeContext& n, Value q) {
  if (const double scale = n.real("scale", 0); scale != 0) return scale;
  if (!q->dim(3).is_constant()) throw UnknownValue{n.size(q->dim(3))};
  return 1 / std::sqrt(static_cast<double>(q->dim(3).offset()));
}

/// What is added to the scores, as it is put together. It broadcasts to [B, H, S, T].
class ScoreBias {
 public:
  ScoreBias(Builder& b, Value q, Value k)
      : b_(b), dtype_(widened(q->dtype())), plane_{q->dim(2), k->dim(2)} {}

  Value value() const { return value_; }
  Value key() { return b_.iota({plane_[1]}, 0); }
  /// Where a key is no later than its query, the first of which is at `past`.
  Value is_causal(const Dim& past) {
    return b_.apply(LessEqual, {key(), b_.apply(Add, {b_.iota({plane_[0], 1}, 0), b_.size(past)})});
  }

  void add(Value term) {
    term = b_.cast(term, dtype_);
    value_ = value_ ? b_.apply(Add, {value_, term}) : term;
  }
  /// Puts `penalty` in place of the bias so far, except where `kept`.
  void hide(Value kept, double penalty) {
    value_ = b_.apply(Select, {kept, value_ ? value_ : b_.scalar(dtype_, 0), penalty});
  }

 private:
  Builder& b_;
  DType dtype_;
  Shape plane_;
  Value value_ = nullptr;
};

/// Which keys one of Microsoft's masks keeps. Its shape says what it holds.
Value kept_keys(NodeContext& n, Value mask, Value key, const Dim& batch, const Dim& queries) {
  if (!is_integer(mask->dtype())) reject("the mask must hold integers, found {}", mask->dtype());
  mask = n.cast(mask, DType::I64);
  const Dim keys = key->dim(0);
  if (mask->rank() == 1) {
    const Value lengths = n.conform(mask, {batch}, "there must be a key length for each sequence");
    return n.apply(Less, {key, n.unsqueeze(lengths, {1, 2, 3})});
  }
  const std::string_view rule = "the mask must cover every sequence and key";
  if (mask->rank() == 2)
    return n.unsqueeze(n.apply(Less, {0.0, n.conform(mask, {batch, keys}, rule)}), {1, 2});
  return n.unsqueeze(n.apply(Less, {0.0, n.conform(mask, {batch, queries, keys}, rule)}), {1});
}

Value microsoft_attention(NodeContext& n) {
  for (const char* name : {"do_rotary", "past_present_share_buffer"}) {
    if (n.flag(name)) reject("the attribute '{}' is not supported", name);
  }
  n.ignore("rotary_embedding_dim");
  Value packed = n.matmul(n.input(0, 3), n.input(1, 2));
  if (n.has_input(2))
    packed = n.apply(
        Add, {packed, n.conform(n.input(2), {packed->dim(2)}, "the bias must match the weights")});

  const auto given = n.find<Extents>("qkv_hidden_sizes");
  const Shape widths =
      given ? to_shape(*given)
            : Shape(3, n.divide_evenly(packed->dim(2), 3, "the weights must hold Q, K and V"));
  if (widths.size() != 3 || !std::ranges::all_of(widths, is_nonnegative))
    reject("'qkv_hidden_sizes' must hold three sizes, found {}", bracketed(widths));
  n.require(Check::Equal, widths[0] + widths[1] + widths[2], packed->dim(2),
            "the hidden sizes must add up to the weights' columns");
  const int64_t heads = head_count(n, "num_heads");
  const Value q = split_heads(n, n.slice(packed, 2, 0, widths[0]), heads);
  const Value k = split_heads(n, n.slice(packed, 2, widths[0], widths[1]), heads);
  const Value v = split_heads(n, n.slice(packed, 2, widths[0] + widths[1], widths[2]), heads);

  ScoreBias bias(n, q, k);
  const double penalty = n.real("mask_filter_value", -10000);
  if (n.has_input(3))
    bias.hide(kept_keys(n, n.input(3), bias.key(), q->dim(0), q->dim(2)), penalty);
  if (n.integer("unidirectional", 0) == 1) bias.hide(bias.is_causal(0), -FLT_MAX);
  if (n.has_input(5)) bias.add(n.input(5, 4));
  return join_heads(n, n.attention(q, k, v, bias.value(), {scale_for(n, q)}));
}

Outputs standard_attention(NodeContext& n) {
  if (n.real("softcap", 0) != 0) reject("the attribute 'softcap' is not supported");
  for (const char* name :
       {"qk_matmul_output_mode", "softmax_precision", "q_num_heads", "kv_num_heads"})
    n.ignore(name);
  const bool is_packed = n.input(0)->rank() == 3;
  const auto heads_of = [&](int index, std::string_view count) {
    return is_packed ? split_heads(n, n.input(index, 3), head_count(n, count)) : n.input(index, 4);
  };
  const auto after_past = [&](int index, Value x) {
    return n.has_input(index) ? n.concat({n.input(index, 4), x}, 2) : x;
  };
  const Value q = heads_of(0, "q_num_heads");
  const Value k = after_past(4, heads_of(1, "kv_num_heads")),
              v = after_past(5, heads_of(2, "kv_num_heads"));

  ScoreBias bias(n, q, k);
  if (const Value mask = n.optional_input(3)) {
    mask->dtype() == DType::Bool ? bias.hide(mask, -HUGE_VAL) : bias.add(mask);
  }
  if (n.flag("is_causal"))
    bias.hide(bias.is_causal(n.has_input(4) ? n.input(4)->dim(2) : 0), -HUGE_VAL);
  const Value result = n.attention(q, k, v, bias.value(), {scale_for(n, q), true});
  return Values{is_packed ? join_heads(n, result) : n.transpose(result, {0, 2, 1, 3}), k, v};
}

}  // namespace

void add_attention_operators(Domain& standard, Domain& microsoft) {
  standard.add("Attention", 23, standard_attention);
  microsoft.add("Attention", 1, microsoft_attention);
}

}  // namespace graphkiln
