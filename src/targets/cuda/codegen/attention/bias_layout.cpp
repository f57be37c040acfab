#include "targets/cuda/codegen/attention/bias_layout.h"

#include <map>
#include <utility>

#include "ir/stored_copy.h"
#include "kernel/recomputing.h"
#include "passes/match.h"
#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/attention/term_axes.h"

namespace kiln::cuda {
namespace {

/// `x`, as a view of a copy whose `axis` is last and in fragment order.
Value stored_in_fragment_order(Builder& b, Value x, int axis) {
  constexpr int kPairs = 4, kLanes = 4, kRun = kPairs * kLanes * 2;
  const int last = x->rank() - 1;
  const Dim runs = ceil_div(x->dim(axis), kRun);
  const Value padded = b.pad(b.move_axis(x, axis, last), last, kRun * runs, 0);
  // As there are as many pairs as lanes, this is its own inverse.
  const auto swap_pairs_and_lanes = [&](Value rows) {
    const Shape split = joined(sublist(rows->shape(), 0, last), {runs, kPairs, kLanes, 2});
    return b.reshape(b.move_axis(b.reshape(rows, split), last + 1, last + 2), rows->shape());
  };
  const Value copy = stored_copy(b, swap_pairs_and_lanes(padded));
  return b.move_axis(b.slice(swap_pairs_and_lanes(copy), last, 0, x->dim(axis)), last, axis);
}

/// Whether it is one instruction on a single operand that takes no more memory.
bool is_best_left_to_kernel(Value node) {
  if (node->applies(ScalarOp::Select))
    return splat_value(node->inputs[1]) && splat_value(node->inputs[2]);
  return widens(node);
}

/// What the nodes of a graph are made from.
struct Provenance {
  explicit Provenance(const Graph& graph)
      : is_static(find_static_nodes(graph)),
        is_cheap(find_cheap_nodes(graph)),
        reads_input(graph.depends_on(&Node::is<op::Input>)),
        reads_weight(graph.depends_on(
            [](Value node) { return node->is<op::Constant>() && !splat_value(node); })),
        is_activation(graph.depends_on([&](Value node) -> bool {
          return reads_input[node->id] && (node->is_product() || node->is<op::Attention>());
        })) {}

  std::vector<bool> is_static, is_cheap, reads_input, reads_weight, is_activation;
};

/// Rebuilds the terms of one attention. It follows each score's coordinates down through them.
class BiasLayout {
 public:
  BiasLayout(Rewriter& b, const Provenance& provenance, const Values& terms)
      : b_(b),
        provenance_(provenance),
        score_(variables_over(terms[0]->shape())),
        has_computed_bias_(std::ranges::any_of(
            terms, [&](Value term) -> bool { return provenance.is_activation[term->id]; })) {}

  Value rebuild(Value term) { return visit(term, score_, {}, 0); }

 private:
  /// The gather that a node is an index of, if it is one, and the extent that it indexes.
  struct Indexed {
    Value gather = nullptr;
    Dim extent;
  };
  struct Visited {
    Coordinates at;
    Value result;
  };

  Value visit(Value old, const Coordinates& at, const Indexed& indexed, int depth) {
    constexpr int kDeepest = 48;
    if (!varies(at, kKeyAxis) || depth > kDeepest) return b_[old];
    if (const auto axis = axis_to_store(old, at)) return store(b_[old], *axis, indexed);
    if (old->is_view()) {
      const Value x = visit(old->inputs[0], through_view(old, at), indexed, depth + 1);
      return with_operands(old, {x});
    }
    if (!old->is<op::Elementwise, op::Gather>()) return b_[old];
    std::vector<Visited>& visits = visited_[old->id];
    if (const auto found = std::ranges::find(visits, at, &Visited::at); found != visits.end())
      return found->result;
    const Value result = with_operands(old, visit_operands(old, at, depth + 1));
    visits.push_back({at, result});
    return result;
  }

  Values visit_operands(Value old, const Coordinates& at, int depth) {
    const auto* gather = old->as<op::Gather>();
    if (!gather) return mapped(old->inputs, [&](Value x) { return visit(x, at, {}, depth); });
    const Value table = old->inputs[0];
    Values operands = {b_[table]};
    for (int axis = 0; axis < table->rank(); ++axis) {
      if (gather->sources[axis] != op::Gather::kIndexed) continue;
      operands.push_back(visit(old->inputs[operands.size()], at, {old, table->dim(axis)}, depth));
    }
    return operands;
  }

  Value with_operands(Value old, const Values& operands) {
    if (operands == b_[old]->inputs) return b_[old];
    const Origins outer = std::exchange(b_.origins, old->origins);
    const Value node = b_.add(old->op, operands, old->type);
    b_.origins = outer;
    return node;
  }

  bool varies(const Coordinates& at, TermAxis axis) const {
    return score_[axis] != 0 &&
           std::ranges::any_of(at, [&](const Dim& x) { return x.mentions(score_[axis]); });
  }

  /// The axis that runs along the keys, if exactly one does.
  std::optional<int> key_axis(const Coordinates& at) const {
    const Dim& key = score_[kKeyAxis];
    const auto found = std::ranges::find(at, key);
    const auto count = std::ranges::count_if(at, [&](const Dim& x) { return x.mentions(key); });
    if (found == at.end() || count != 1) return std::nullopt;
    return static_cast<int>(found - at.begin());
  }

  /// A view is stored only if nothing beneath it has an axis of keys.
  std::optional<int> axis_to_store(Value old, const Coordinates& at) const {
    Value core = old;
    for (Coordinates beneath = at; core->is_view(); core = core->inputs[0]) {
      beneath = through_view(core, beneath);
      if (core->is<op::Broadcast>() || key_axis(beneath)) return std::nullopt;
    }
    return is_worth_storing(core, at) ? key_axis(at) : std::nullopt;
  }

  /// What grows with both the queries and the keys is stored only if it would be in memory anyway.
  /// The exception is a mask of integer arithmetic beside a bias that each layer computes, as the
  /// kernel has no registers for both.
  bool is_worth_storing(Value node, const Coordinates& at) const {
    const int id = node->id;
    if (provenance_.is_activation[id] || is_best_left_to_kernel(node)) return false;
    if (!varies(at, kQueryAxis)) return provenance_.reads_input[id] || provenance_.reads_weight[id];
    if (!provenance_.reads_input[id]) return provenance_.is_static[id] || !provenance_.is_cheap[id];
    if (node->applies(ScalarOp::Cast) && node->dtype() == DType::Bool)
      return has_computed_bias_ && !varies(at, kHeadAxis);
    const bool serves_whole_batch = score_[kBatchAxis] != 0 && !varies(at, kBatchAxis);
    return node->is<op::Input>() && serves_whole_batch;
  }

  /// Indices are checked as they are stored, and take 16 bits. The minimum then changes nothing,
  /// but proves to the CUDA compiler that the gather's own check cannot fail.
  Value store(Value x, int axis, const Indexed& indexed) {
    if (!indexed.gather || !is_fixed(indexed.extent, 1 << 16))
      return stored_in_fragment_order(b_, x, axis);
    const Origins outer = std::exchange(b_.origins, indexed.gather->origins);
    const Value checked = b_.bounded(x, indexed.extent - 1, indexed.gather->as<op::Gather>()->rule);
    const Value stored = stored_in_fragment_order(b_, b_.cast(checked, DType::U16), axis);
    const auto most = static_cast<double>(indexed.extent.offset() - 1);
    const Value least = b_.apply(ScalarOp::Min, {b_.cast(stored, DType::I32), most});
    const Value index = b_.cast(least, DType::I64);
    b_.origins = outer;
    return index;
  }

  Rewriter& b_;
  const Provenance& provenance_;
  Coordinates score_;
  bool has_computed_bias_;
  std::map<int, std::vector<Visited>> visited_;
};

}  // namespace

std::optional<Graph> lay_out_biases(const Graph& graph, const Gpu& gpu) {
  if (std::ranges::none_of(graph.nodes(), &Node::is<op::Attention>)) return std::nullopt;
  const TermVariation variation(graph);
  const std::vector<bool> is_wanted = mapped(graph.nodes(), [&](Value node) -> bool {
    const Values terms = terms_of(node);
    return !terms.empty() && variation.of(node, terms)[kQueryAxis];
  });
  if (!contains(is_wanted, true)) return std::nullopt;
  const Provenance provenance(graph);
  return Rewriter::rebuild(
      graph, gpu.options.passes.builder_options(), [&](Rewriter& b, Value old) {
        if (!is_wanted[old->id]) return b.copy(old);
        const Values terms = terms_of(old);
        BiasLayout layout(b, provenance, terms);
        Values operands = mapped(sublist(old->inputs, 0, 3), [&](Value x) { return b[x]; });
        for (const Value term : terms) operands.push_back(layout.rebuild(term));
        if (const Value offsets = offsets_of(old)) operands.push_back(b[offsets]);
        return b.add(old->op, operands, old->type);
      });
}

}  // namespace kiln::cuda
