#include "import/ops/nn/attention_common.h"

#include <cmath>

namespace kiln {

using enum ScalarOp;

int64_t head_count(NodeContext& n, std::string_view attribute) {
  const auto heads = n.get<int64_t>(attribute);
  if (heads < 1) reject("'{}' must be positive, found {}", attribute, heads);
  return heads;
}

Value split_heads(Builder& b, Value x, const Dim& heads) {
  const Dim depth = b.divide_evenly(x->dim(2), heads, "the number of heads must divide the width");
  return b.transpose(b.reshape(x, {x->dim(0), x->dim(1), heads, depth}), {0, 2, 1, 3});
}

Value join_heads(Builder& b, Value x) {
  return b.reshape(x, {x->dim(0), x->dim(1), x->dim(2) * x->dim(3)});
}

double scale_for(NodeContext& n, Value q) {
  if (const double scale = n.real("scale", 0); scale != 0) return scale;
  if (!q->dim(3).is_constant()) throw UnknownValue{n.size(q->dim(3))};
  return 1 / std::sqrt(static_cast<double>(q->dim(3).offset()));
}

Value rotate(Builder& b, Value x, Value cos, Value sin, bool interleaved) {
  const Dim pairs = cos->dim(-1);
  b.require(Check::AtMost, 2 * pairs, x->dim(3), "the rotated channels must fit in a head");
  const auto widen = [&](Value v) { return b.cast(v, widened(x->dtype())); };
  const auto half = [&](int which) {
    return widen(interleaved ? b.slice(x, 3, which, pairs, 2)
                             : b.slice(x, 3, pairs * which, pairs));
  };
  const Value first = half(0), second = half(1);
  const auto for_each_head = [&](Value angle) {
    return b.broadcast(b.unsqueeze(widen(angle), {1}), first->shape());
  };
  const Value c = for_each_head(cos), s = for_each_head(sin);

  const auto mix = [&](ScalarOp sign, Value along, Value across) {
    const Value mixed =
        b.cast(b.apply(sign, {b.apply(Mul, {along, c}), b.apply(Mul, {across, s})}), x->dtype());
    return interleaved ? b.unsqueeze(mixed, {4}) : mixed;
  };
  const Value rotated =
      b.reshape(b.concat({mix(Sub, first, second), mix(Add, second, first)}, interleaved ? 4 : 3),
                {x->dim(0), x->dim(1), x->dim(2), 2 * pairs});
  return x->dim(3) == 2 * pairs
             ? rotated
             : b.concat({rotated, b.slice(x, 3, 2 * pairs, x->dim(3) - 2 * pairs)}, 3);
}

Value rows_at(Builder& b, Value table, Value positions) {
  // A choice between two whole tables is made after the lookup, on far fewer elements.
  if (const Values& in = table->inputs;
      table->applies(Select) && in[0]->is<op::Broadcast>() && in[0]->inputs[0]->type.count() == 1) {
    return b.apply(Select, {b.reshape(in[0]->inputs[0], {}), rows_at(b, in[1], positions),
                            rows_at(b, in[2], positions)});
  }
  return b.take(table, 0, positions, "a position must be a row of the rotary tables");
}

ScoreBias::ScoreBias(Builder& b, Value q, Value k)
    : b_(b), dtype_(widened(q->dtype())), queries_(q->dim(2)), keys_(k->dim(2)) {}

Value ScoreBias::key() { return b_.iota({keys_}, 0); }

Value ScoreBias::query(Value past) { return b_.apply(Add, {b_.iota({queries_, 1}, 0), past}); }

void ScoreBias::add(Value term) {
  term = b_.cast(term, dtype_);
  value_ = value_ ? b_.apply(Add, {value_, term}) : term;
}

void ScoreBias::hide(Value kept, double penalty) {
  value_ = b_.apply(Select, {kept, value_ ? value_ : b_.scalar(dtype_, 0), penalty});
}

void ScoreBias::hide_future(Value past, double penalty) {
  hide(b_.apply(LessEqual, {key(), query(past)}), penalty);
}

}  // namespace kiln
