#include "padding/terms.h"

#include <utility>

#include "ir/stored_copy.h"
#include "passes/match.h"
#include "support/algorithm.h"

namespace kiln::padding {
namespace {

using enum ScalarOp;

constexpr int kScoreRank = 4, kNoScoreAxis = -1;
/// Beneath so many nodes, the rest of a term is taken as it is.
constexpr int kDeepestTerm = 64;

/// The operation of `old` on operands with a score's axes. Its result is no larger than they and
/// `shape` need. A gather's table is not among them.
Value on_score_axes(Builder& b, Value old, const Op& op, Values operands, Value table = nullptr,
                    Shape shape = Shape(kScoreRank, 1)) {
  const Origins outer = std::exchange(b.origins, old->origins);
  for (const Value x : operands) shape = b.broadcast_shape(shape, x->shape());
  for (Value& x : operands) x = b.broadcast(x, shape);
  const Value node = b.add(op, table ? joined({table}, operands) : operands, {old->dtype(), shape});
  b.origins = outer;
  return node;
}

/// The same for a gather, each of whose result's axes becomes the one in `axes`.
Value gather_on_score_axes(Rewriter& b, Value old, const Axes& axes, const Values& indices) {
  op::Gather gather = *old->as<op::Gather>();
  Shape shape(kScoreRank, 1);
  for (int& source : gather.sources) {
    if (source == op::Gather::kIndexed) continue;
    shape[axes[source]] = old->dim(source);
    source = axes[source];
  }
  return on_score_axes(b, old, gather, indices, b[old->inputs[0]], shape);
}

/// Whether a gather's table runs along none of these axes of its result.
bool only_indexes(Value gather, const std::function<bool(int axis)>& is_among) {
  return gather->is<op::Gather>() &&
         std::ranges::none_of(gather->as<op::Gather>()->sources, [&](int source) {
           return source != op::Gather::kIndexed && is_among(source);
         });
}

bool indexes_tokens(Value node) {
  return only_indexes(node, [](int axis) { return axis >= kQuery; });
}

Axes long_axes_of(Value node) {
  Axes axes = sequence(0, node->rank());
  std::erase_if(axes, [&](int axis) { return node->dim(axis) == 1; });
  return axes;
}

class PlainTerms {
 public:
  /// `axes` has the axis of the scores along which each of the node's runs.
  Value of(Rewriter& b, Value old, Axes axes, int depth = 0) {
    for (int axis = 0; axis < old->rank(); ++axis) {
      if (old->dim(axis) == 1) axes[axis] = kNoScoreAxis;
    }
    Value& known = known_[{old->id, axes}];
    if (!known) known = depth < kDeepestTerm ? rebuild(b, old, axes, depth + 1) : nullptr;
    if (!known) known = as_view(b, old, axes);
    return known;
  }

 private:
  /// Null for a node that cannot be looked into.
  Value rebuild(Rewriter& b, Value old, const Axes& axes, int depth) {
    const auto each = [&](const Values& operands) {
      return mapped(operands, [&](Value x) { return of(b, x, axes, depth); });
    };
    if (const auto number = splat_value(old))
      return b.splat({old->dtype(), Shape(kScoreRank, 1)}, *number);
    if (const auto* iota = old->as<op::Iota>(); iota && axes[iota->axis] != kNoScoreAxis)
      return b.line(Shape(kScoreRank, old->dim(iota->axis)), axes[iota->axis]);
    if (old->is_view()) {
      const auto beneath = axes_beneath(old, axes);
      return beneath ? of(b, old->inputs[0], *beneath, depth) : nullptr;
    }
    if (old->is<op::Elementwise>()) return apply(b, old, each(old->inputs));
    if (!only_indexes(old, [&](int axis) { return axes[axis] == kNoScoreAxis; })) return nullptr;
    return gather_on_score_axes(b, old, axes, each(sublist(old->inputs, 1, old->inputs.size())));
  }

  static std::optional<Axes> axes_beneath(Value view, const Axes& axes) {
    if (view->is<op::Broadcast>()) return axes;
    const Value x = view->inputs[0];
    Axes beneath(x->rank(), kNoScoreAxis);
    const auto* transpose = view->as<op::Transpose>();
    const Axes outer = transpose ? sequence(0, view->rank()) : long_axes_of(view);
    const Axes inner = transpose ? transpose->order : long_axes_of(x);
    if (view->is<op::Slice>() || select(view->shape(), outer) != select(x->shape(), inner))
      return std::nullopt;
    for (size_t i = 0; i < outer.size(); ++i) beneath[inner[i]] = axes[outer[i]];
    return beneath;
  }

  /// Transformers makes a bidirectional mask of "0 <= query", which always holds.
  static Value apply(Builder& b, Value old, const Values& operands) {
    if (old->applies(LessEqual) && splat_value(operands[0]) == 0.0 && operands[1]->is<op::Iota>())
      return b.splat({DType::Bool, Shape(kScoreRank, 1)}, 1);
    for (const int side : {0, 1}) {
      if (old->applies(And) && splat_value(operands[side]) == 1.0) return operands[1 - side];
    }
    return on_score_axes(b, old, old->op, operands);
  }

  static Value as_view(Rewriter& b, Value old, const Axes& axes) {
    const Axes own = long_axes_of(old);
    Axes order = sequence(0, static_cast<int>(own.size()));
    std::ranges::sort(order, {}, [&](int i) { return axes[own[i]]; });
    Shape shape(kScoreRank, 1);
    for (const int axis : own) shape[axes[axis]] = old->dim(axis);
    if (std::ranges::is_sorted(order)) return b.reshape(b[old], shape);
    return b.reshape(b.transpose(b.reshape(b[old], select(old->shape(), own)), order), shape);
  }

  std::map<std::pair<int, Axes>, Value> known_;
};

bool varies_by_token(Value node) { return node->dim(kQuery) != 1 || node->dim(kKey) != 1; }

/// `known` has the answers for its operands.
std::optional<int64_t> drift_of(Value node, const std::vector<std::optional<int64_t>>& known) {
  constexpr int64_t kLargestDrift = 1 << 20;
  if (node->rank() != kScoreRank) return std::nullopt;
  if (!varies_by_token(node)) return 0;
  if (const auto* iota = node->as<op::Iota>()) return iota->axis >= kQuery ? 1 : 0;
  if (!node->is<op::Elementwise, op::Broadcast>() && !indexes_tokens(node)) return std::nullopt;
  Extents drifts;
  for (size_t i = node->is<op::Gather>() ? 1 : 0; i < node->inputs.size(); ++i) {
    const std::optional<int64_t>& drift = known[node->inputs[i]->id];
    if (!drift || std::abs(*drift) > kLargestDrift) return std::nullopt;
    drifts.push_back(*drift);
  }
  if (drifts == Extents(drifts.size(), 0)) return 0;
  // Only wide integers drift, as floats would round and narrow integers might wrap.
  const bool stays_wide = node->dtype() == DType::I64 || node->dtype() == DType::I32;
  if (node->is<op::Broadcast>() || (node->applies(Cast) && stays_wide)) return drifts[0];
  if (node->applies(Neg)) return -drifts[0];
  if (node->applies(Add)) return drifts[0] + drifts[1];
  if (node->applies(Sub)) return drifts[0] - drifts[1];
  const bool compares = node->applies(Less) || node->applies(LessEqual) || node->applies(Equal);
  return compares && drifts[0] == drifts[1] ? std::optional<int64_t>(0) : std::nullopt;
}

}  // namespace

std::optional<Graph> with_plain_terms(const Graph& graph) {
  const std::vector<bool> reads_input = graph.depends_on(&Node::is<op::Input>);
  const auto is_wanted = [&](Value node) {
    return node->is<op::Attention>() && !node->is_packed_attention() &&
           std::ranges::any_of(terms_of(node), [&](Value x) -> bool { return reads_input[x->id]; });
  };
  if (std::ranges::none_of(graph.nodes(), is_wanted)) return std::nullopt;
  PlainTerms plain;
  return Rewriter::rebuild(graph, {.merge_duplicates = true}, [&](Rewriter& b, Value old) {
    if (!is_wanted(old)) return b.copy(old);
    Values operands = mapped(sublist(old->inputs, 0, 3), [&](Value x) { return b[x]; });
    for (const Value term : terms_of(old))
      operands.push_back(b.broadcast(plain.of(b, term, sequence(0, kScoreRank)), term->shape()));
    return b.add(old->op, operands, old->type);
  });
}

// A sequence that wraps around has its tokens at other distances than before.
RotatedTerms::RotatedTerms(const Graph& graph, Rewriter& b, Value positions, bool wraps_around)
    : b_(b), positions_(positions), reads_input_(graph.depends_on(&Node::is<op::Input>)) {
  drift_.resize(graph.size());
  if (wraps_around) return;
  for (const Value node : graph.nodes()) drift_[node->id] = drift_of(node, drift_);
}

Value RotatedTerms::operator()(Value term) { return b_.broadcast(rotate(term, 0), term->shape()); }

Value RotatedTerms::rotate(Value old, int depth) {
  if (old->is<op::Broadcast>()) return rotate(old->inputs[0], depth);
  if (!varies_by_token(old) || drift_[old->id] == 0) return b_[old];
  Value& known = rotated_[old];
  if (known) return known;
  const auto each = [&](const Values& operands) {
    return mapped(operands, [&](Value x) { return rotate(x, depth + 1); });
  };
  // A padding mask is looked up once for all layers.
  if (reads_input_[old->id] && (old->dim(kQuery) == 1 || old->dim(kKey) == 1)) {
    known = stored_copy(b_, look_up(old));
  } else if (const auto* iota = old->as<op::Iota>(); iota && iota->axis >= kQuery) {
    known = b_.unsqueeze(positions_, {kHead, kQuery + kKey - iota->axis});
  } else if (depth < kDeepestTerm && old->is<op::Elementwise>()) {
    known = on_score_axes(b_, old, old->op, each(old->inputs));
  } else if (depth < kDeepestTerm && indexes_tokens(old)) {
    known = gather_on_score_axes(b_, old, sequence(0, kScoreRank),
                                 each(sublist(old->inputs, 1, old->inputs.size())));
  } else {
    known = look_up(old);
  }
  return known;
}

Value RotatedTerms::look_up(Value old) {
  Shape shape = old->shape();
  shape[kBatch] = positions_->dim(0);
  Axes sources = sequence(0, kScoreRank);
  Values indices;
  // A kernel also evaluates its terms for the keys that round the last block up.
  const Value positions = b_.apply(Min, {positions_, b_.size(positions_->dim(1) - 1)});
  for (const int axis : {kQuery, kKey}) {
    if (shape[axis] == 1) continue;
    sources[axis] = op::Gather::kIndexed;
    indices.push_back(b_.unsqueeze(positions, {kHead, kQuery + kKey - axis}));
  }
  return b_.gather_in_range(b_.broadcast(b_[old], shape), sources, indices, shape);
}

}  // namespace kiln::padding
