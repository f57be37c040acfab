#include "padding/key_mask.h"

#include <cmath>
#include <set>

#include "ir/decompose.h"
#include "padding/terms.h"
#include "passes/hidden_keys.h"
#include "passes/match.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

using enum ScalarOp;

/// A key counts as visible if its mask is at least this, which is small beside any hiding gap.
constexpr double kLeastVisible = -64;
/// A lesser mask's number may be rounded to 16 bits on its way.
constexpr double kLeastRounded = 0.98;

Value over_heads_and_queries(Builder& b, Value x, Reducer reducer) {
  Axes axes = {kHead, kQuery};
  std::erase_if(axes, [&](int axis) { return x->dim(axis) == 1; });
  return b.reduce(x, reducer, axes);
}

}  // namespace

Values inputs_behind(const Values& values) {
  Values pending = values, inputs;
  std::set<Value> seen(values.begin(), values.end());
  while (!pending.empty()) {
    const Value node = pending.back();
    pending.pop_back();
    if (node->is<op::Input>()) find_or_append(inputs, node);
    for (const Value operand : node->inputs) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  std::ranges::sort(inputs, {}, &Node::id);
  return inputs;
}

std::optional<KeyMask> KeyMask::of(Value attention) {
  const auto* op = attention->as<op::Attention>();
  if (!op || attention->is_packed_attention()) return std::nullopt;
  KeyMask mask(attention);
  double penalty = HUGE_VAL;
  Values hiding;
  auto next_term = attention->inputs.begin() + 3;
  for (const ScoreStep& step : op->score_mod) {
    Values addends;
    if (step.kind == ScoreStep::Add) {
      mask.sort_addends(*next_term++, addends, 0);
      if (addends.empty()) continue;
      for (const Value x : addends) {
        const std::optional<double> own = smallest_penalty(x);
        penalty = std::min(penalty, own.value_or(HUGE_VAL));
        if (own) hiding.push_back(x);
      }
    } else if (step.kind == ScoreStep::Fill) {
      addends = {without<op::Broadcast>(*next_term++)};
      if (step.number <= -kSmallestHidingGap) {
        penalty = std::min(penalty, -step.number);
        hiding.push_back(addends[0]);
      }
    }
    mask.steps_.push_back(step);
    if (step.takes_term()) mask.terms_.push_back(addends);
  }
  std::erase_if(hiding, [](Value x) { return x->dim(kKey) == 1; });
  mask.inputs_ = inputs_behind(hiding);
  penalty *= gain_of(op->score_mod);
  mask.is_certain_ = penalty > certain_gap(*op);
  mask.gap_ = mask.is_certain_ ? certain_gap(*op) : kLeastRounded * penalty;
  if (mask.inputs_.empty() || mask.gap_ < kSmallestHidingGap) return std::nullopt;
  return mask;
}

// T5 adds its mask to a position bias, which varies by head and would make the mask costly.
void KeyMask::sort_addends(Value term, Values& masks, int depth) {
  constexpr int kDeepestSum = 3;
  term = without_float_casts(without<op::Broadcast>(term));
  if (!may_hide_keys(term)) {
    biases_.push_back(term);
  } else if (term->applies(Add) && depth < kDeepestSum) {
    for (const Value x : term->inputs) sort_addends(x, masks, depth + 1);
  } else {
    masks.push_back(term);
  }
}

Values KeyMask::parts() const {
  Values all;
  for (const Values& addends : terms_) all = joined(std::move(all), addends);
  return all;
}

double KeyMask::largest_score() const {
  return small_score(*attention_->as<op::Attention>()) * gap_ / kSmallestHidingGap;
}

Value KeyMask::logits(Rewriter& b) const {
  const DType dtype = widened(attention_->dtype());
  const Values sums = mapped(terms_, [&](const Values& addends) {
    Value sum = b.cast(b[addends[0]], dtype);
    for (size_t i = 1; i < addends.size(); ++i)
      sum = b.apply(Add, {sum, b.cast(b[addends[i]], dtype)});
    return sum;
  });
  return apply_score_mod(b, steps_, b.scalar(dtype, 0), sums.begin());
}

Value KeyMask::by_batch(Rewriter& b, Value reduced, const Dim& columns) const {
  return b.broadcast(b.squeeze(reduced, {kHead, kQuery}), {attention_->dim(0), columns});
}

// A NaN hides nothing, and does not count as visible either.
Value KeyMask::is_live(Rewriter& b) const {
  const Value all = logits(b);
  const Value is_seen = b.apply(Not, {b.apply(Less, {all, -gap_})});
  return by_batch(b, over_heads_and_queries(b, is_seen, Reducer::Max), all->dim(kKey));
}

Value KeyMask::sees_itself(Rewriter& b) const {
  Value own = logits(b);
  if (own->dim(kQuery) != 1)
    own = b.gather(own, {kBatch, kHead, kKey, kKey}, {}, collapsed(own->shape(), {kQuery}));
  const Value is_visible = b.apply(LessEqual, {kLeastVisible, own});
  return by_batch(b, over_heads_and_queries(b, is_visible, Reducer::Min), own->dim(kKey));
}

Value KeyMask::sees_a_key(Rewriter& b) const {
  const Value is_visible = b.apply(LessEqual, {kLeastVisible, logits(b)});
  const Value sees = b.reduce(is_visible, Reducer::Max, {kKey});
  return by_batch(b, over_heads_and_queries(b, sees, Reducer::Min), 1);
}

}  // namespace kiln::padding
