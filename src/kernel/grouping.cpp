// Walks the graph backwards, so that each node knows who needs which of its elements before it
// chooses: to be recomputed by all of them, to join one, or to start a group and be stored.

#include "kernel/grouping.h"

#include <array>
#include <climits>
#include <set>
#include <utility>

#include "ir/fence.h"
#include "kernel/domain.h"
#include "kernel/recomputing.h"
#include "support/algorithm.h"
#include "support/progress.h"

namespace kiln {
namespace {

// Limits that keep kernels, and the time to compile them, small.
constexpr int kMostMembers = 256, kMostReshapes = 6, kMostUsesInGroup = 16, kMostCuts = 2;
constexpr int kLargeTotal = 1 << 16;

/// Variables that only stand in for a gather's coordinates while grouping.
constexpr int kFirstLookup = 512;

class Grouping {
 public:
  Grouping(const Graph& graph, const GroupingRules& rules)
      : graph_(graph),
        rules_(rules),
        is_cheap_(find_cheap_nodes(graph)),
        is_free_epilogue_(find_free_epilogues(graph, rules)),
        is_stored_(graph.size()),
        use_counts_(graph.use_counts()),
        first_reader_(graph.size(), INT_MAX),
        uses_(graph.size()) {}

  Partition run() && {
    for (const Value value : joined(graph_.inputs, graph_.outputs))
      is_stored_[storage_of(value)->id] = true;
    for (auto node = graph_.nodes().rbegin(); node != graph_.nodes().rend(); ++node) place(*node);
    std::ranges::reverse(groups_);
    return {std::move(groups_), std::move(is_stored_)};
  }

 private:
  struct Use {
    int group;  ///< Groups that run later have lower numbers.
    Coordinates at;
    int reshapes;       ///< On the way from the root.
    double stride = 1;  ///< The product of the steps of the slices on that way.
    /// How often that way leads from a Concat into a slice, as in a roll. The parts are often cut
    /// from one value, so each time multiplies the loads of that.
    int cuts = 0;
    bool is_in_part = false;  ///< Whether it has met a Concat since its last slice.
    bool is_in_range = true;  ///< Whether it has met neither a Concat nor a gather.
    bool repeats = false;     ///< Whether the group has chosen to compute it at several places.

    bool is_too_far() const {
      return reshapes > kMostReshapes || cuts > kMostCuts || stride > op::Slice::kLongestJointStep;
    }
  };

  void place(Value node) {
    check_deadline_if_due();
    const std::vector<Use> uses = std::move(uses_[node->id]);
    if (node->is<op::Fill>() || (node->is<op::Update>() && rules_.generates_updates))
      return start_filling(node);
    if (node->is<op::Input>() || (uses.empty() && !is_stored_[node->id])) return;
    if (node->is_product()) {
      for (const Use& use : uses) readers_of_later_sums_.insert(use.group);
    }
    if (node->is_product() ||
        node->is<op::Pool, op::Attention, op::PagedAttention, op::BlockMask>() ||
        node->has_extern_kernel())
      return start_anchor(node, node);
    if (puts_heads_first(node)) return start_anchor(node->inputs[0], node);
    const bool is_free =
        node->inputs.empty() || node->is_view() || (rules_.fuses_kernels && is_cheap_[node->id]);
    if (is_free && try_to_recompute(node, uses)) return;
    if (try_to_join(node, uses) || try_to_repeat(node, uses)) return;
    // It is better to store a value before it is widened.
    if (!(rules_.fuses_kernels && widens(node) && try_to_recompute(node, uses)))
      start_generated(node);
  }

  /// An attention kernel can store its result in either order.
  bool puts_heads_first(Value node) const {
    const auto* transpose = node->as<op::Transpose>();
    return rules_.fuses_kernels && is_stored_[node->id] && transpose &&
           transpose->order == Axes{0, 2, 1, 3} && node->inputs[0]->is<op::Attention>() &&
           use_counts_[node->inputs[0]->id] == 1;
  }

  /// Makes `node` part of each group that needs it.
  bool try_to_recompute(Value node, const std::vector<Use>& uses) {
    const auto is_within_limits = [&](const Use& use) {
      return !use.is_too_far() &&
             std::ranges::count(uses, use.group, &Use::group) <= kMostUsesInGroup;
    };
    const bool has_no_limit = node->inputs.empty() || node->is<op::Reshape>();
    if (is_stored_[node->id] || !(has_no_limit || std::ranges::all_of(uses, is_within_limits)))
      return false;
    for (const Use& use : uses) compute(node, use);
    return true;
  }

  bool adds_residual(Value node) const {
    if (is_fence(node)) return adds_residual(node->inputs[0]);
    if (!node->applies(ScalarOp::Add)) return false;
    return std::ranges::any_of(std::array{0, 1}, [&](int side) {
      const Value sums = storage_of(node->inputs[side]);
      return use_counts_[sums->id] == 1 && use_counts_[node->inputs[side]->id] == 1 &&
             !node->inputs[1 - side]->is<op::Broadcast>() && rules_.takes_residual(sums);
    });
  }

  /// In a reduction, a value that has to be stored would cost a pass more. In a larger group, it
  /// would be computed several times.
  bool is_better_as_epilogue(Value node, const Group& group, bool is_shared) const {
    if (!is_free_epilogue_[node->id] || group.anchor) return false;
    if (group.reduces && is_shared) return true;
    const Dim visits = product(extents_of(variables_of(group)));
    return visits != node->type.count() && is_nonnegative(visits - node->type.count());
  }

  /// Joins the first group to need `node`, which stores it for any others.
  bool try_to_join(Value node, const std::vector<Use>& uses) {
    if (!rules_.fuses_kernels || uses.empty()) return false;
    const Use& use = *std::ranges::max_element(uses, {}, &Use::group);
    Group& group = groups_[use.group];
    if (std::ranges::count(uses, use.group, &Use::group) > 1) return false;
    if (group.members.size() >= kMostMembers || use.is_too_far()) return false;
    // What has to wait for another product is better stored quantised, or as one sum in place of
    // its two terms.
    const bool waits = readers_of_later_sums_.contains(use.group);
    if (waits && node->applies(ScalarOp::Saturate)) return false;
    if ((waits || group.reduces) && adds_residual(node)) return false;

    const Element element{node, use.at};
    const bool is_in_range = rules_.recomputes_freely && use.is_in_range;
    const bool is_shared = is_stored_[node->id] || uses.size() > 1;
    if ((is_shared || reduction_axes(node)) && group.anchor) return false;
    if (is_better_as_epilogue(node, group, is_shared)) return false;
    // A large total takes a pass for each reduction, so what is stored anyway is better made
    // before.
    if (is_shared && group.reduces && group.rows.empty() &&
        !is_less(node->type.count(), kLargeTotal))
      return false;
    if (is_shared &&
        (first_reader_[node->id] < group.root->id || !can_store(group, element, is_in_range)))
      return false;
    if (reduction_axes(node) && !adopt_reduction(group, element, is_in_range)) return false;
    if (is_shared) {
      group.results.push_back(element);
      is_stored_[node->id] = true;
    }
    compute(node, use);
    return true;
  }

  /// Joins the one group that needs `node` at a few places: the norm before a rotary embedding, or
  /// the first axis of a bilinear Resize.
  bool try_to_repeat(Value node, std::vector<Use> uses) {
    constexpr size_t kMostPlacesOfNorm = 3, kMostTaps = 2;
    if (!rules_.fuses_kernels || !rules_.recomputes_freely || is_stored_[node->id] ||
        uses.size() < 2 || std::ranges::any_of(uses, &Use::is_too_far) ||
        std::ranges::count(uses, uses[0].group, &Use::group) != std::ssize(uses))
      return false;
    Group& group = groups_[uses[0].group];
    if (group.anchor || group.members.size() >= kMostMembers) return false;
    const bool goes_on = std::ranges::all_of(uses, &Use::repeats) && is_light(node);
    const bool may_start = (uses.size() <= kMostTaps && interpolates(node)) ||
                           (uses.size() <= kMostPlacesOfNorm && ends_a_norm(node) &&
                            adopt_repeated_norm(group, node, uses));
    if (!goes_on && !may_start) return false;
    for (Use& use : uses) {
      use.repeats = !node->is<op::Norm, op::Gather>();
      compute(node, use);
    }
    return true;
  }

  /// All the places must be in one row, and one of them must be the visit's own.
  bool adopt_repeated_norm(Group& group, Value end, const std::vector<Use>& uses) const {
    Value norm = end;
    while (!norm->is<op::Norm>()) {
      norm = *std::ranges::find_if_not(norm->inputs, &Node::is<op::Broadcast>);
      if (use_counts_[norm->id] > 1) return false;
    }
    const auto row_of = [&](Coordinates at) {
      at[norm->as<op::Norm>()->axes[0]] = 0;
      return at;
    };
    const auto is_in_row = [&](const Use& use) { return row_of(use.at) == row_of(uses[0].at); };
    return std::ranges::all_of(uses, is_in_row) && std::ranges::any_of(uses, [&](const Use& use) {
             return adopt_reduction(group, {norm, use.at}, use.is_in_range);
           });
  }

  Use start_group(Value root, const Shape& domain) {
    const Use use{static_cast<int>(groups_.size()), variables_over(domain), 0};
    groups_.push_back({.root = root, .rows = use.at});
    std::erase(groups_.back().rows, 0);
    return use;
  }

  void start_generated(Value node) {
    const Use use = start_group(node, node->shape());
    groups_.back().results = {{node, use.at}};
    is_stored_[node->id] = true;
    if (reduction_axes(node)) adopt_reduction(groups_.back(), {node, use.at}, false);
    compute(node, use);
  }

  /// Starts the group of a Fill, or of a KV cache's Update. It visits the part as that is before
  /// any reshape, so that it can be the epilogue of the GEMM that makes it.
  void start_filling(Value fill) {
    const Value source = storage_of(part_written_by(fill));
    const Use use = start_group(fill, source->shape());
    groups_.back().members = {fill};
    groups_.back().results = {{fill, use.at}};
    is_stored_[storage_of(fill)->id] = true;
    need(source, use);
    if (!fill->is<op::Update>()) return;
    const Dim token = through_reshape(fill->inputs[1]->shape(), source->shape(), use.at)[0];
    need(fill->inputs[2], {use.group, {token}, 0});
  }

  StridedView view_for(Value anchor, int i) const {
    const Value operand = anchor->inputs[i];
    if (operand->is<op::Unpack>()) return dense_view(operand->inputs[0]);
    const auto view = anchor->has_extern_kernel() ? std::nullopt : strided_view(operand);
    return view && rules_.can_read(anchor, i, *view) ? *view : dense_view(operand);
  }

  void start_anchor(Value node, Value destination) {
    const Values terms = terms_of(node);
    const int first_term = node->attention() ? 3 : 0;
    const Use use = start_group(node, terms.empty() ? Shape() : terms[0]->shape());
    is_stored_[destination->id] = true;
    Group& group = groups_.back();
    group.members = {node};
    group.anchor = Anchor{node, destination};
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      if (i >= first_term && i < first_term + std::ssize(terms)) continue;
      const StridedView view = view_for(node, i);
      group.anchor->operands.push_back(view);
      is_stored_[view.base->id] = true;
      first_reader_[view.base->id] = std::min(first_reader_[view.base->id], node->id);
    }
    for (const Value term : terms) {
      group.results.push_back({term, use.at});
      need(term, use);
    }
  }

  /// Makes `node` part of a group, which then needs its operands.
  void compute(Value node, Use use) {
    Group& group = groups_[use.group];
    find_or_append(group.members, node);
    if (node->is_view()) {
      use.at = through_view(node, use.at);
      use.reshapes += std::ranges::any_of(use.at, is_compound) && node->is<op::Reshape>();
      if (const auto* slice = node->as<op::Slice>()) {
        use.stride *= slice->longest_step();
        use.cuts += std::exchange(use.is_in_part, false);
      }
    } else if (node->is<op::Concat>()) {
      use.is_in_part = true;
      use.is_in_range = false;
    } else if (node->is<op::Reduce>()) {
      use.at = reduced_coordinates(group, node, use.at);
    }
    for (const Value& operand : node->inputs) {
      const auto* gather = node->as<op::Gather>();
      need(operand,
           gather && &operand == node->inputs.data() ? in_table(*gather, operand, use) : use);
      if (const auto* concat = node->as<op::Concat>())
        use.at[concat->axis] += -operand->dim(concat->axis);
    }
  }

  static bool is_compound(const Dim& coordinate) {
    return coordinate.mentions(
        [](const Atom& atom) {
          return atom.kind == Atom::Quotient || atom.kind == Atom::Remainder;
        },
        Dim::Interned::Skip);
  }

  Use in_table(const op::Gather& gather, Value table, const Use& use) {
    Use result = use;
    result.at.clear();
    result.is_in_range = false;
    for (int axis = 0; axis < table->rank(); ++axis) {
      const int source = gather.sources[axis];
      result.at.push_back(source == op::Gather::kIndexed
                              ? Dim::index(next_lookup_++, table->dim(axis) + 1)
                              : use.at[source]);
    }
    return result;
  }

  void need(Value node, const Use& use) {
    const auto is_same = [&](const Use& other) {
      return other.group == use.group && other.at == use.at;
    };
    std::vector<Use>& uses = uses_[node->id];
    const auto same = std::ranges::find_if(uses, is_same);
    if (same == uses.end()) return uses.push_back(use);
    same->cuts = std::max(same->cuts, use.cuts);
    same->is_in_range |= use.is_in_range;
  }

  const Graph& graph_;
  const GroupingRules& rules_;
  std::vector<bool> is_cheap_, is_free_epilogue_, is_stored_;
  std::vector<int> use_counts_;
  std::vector<int> first_reader_;  ///< The first anchor to read each node.
  std::vector<std::vector<Use>> uses_;
  std::vector<Group> groups_;
  std::set<int> readers_of_later_sums_;  ///< Groups that read a product after the node in hand.
  int next_lookup_ = kFirstLookup;
};

}  // namespace

const StridedView& Anchor::view_of(Value operand) const {
  return operands[std::find(node->inputs.begin() + 2, node->inputs.end(), operand) -
                  node->inputs.begin()];
}

Value part_written_by(Value node) {
  return node->is<op::Fill>()     ? node->inputs[0]
         : node->is<op::Update>() ? node->inputs[1]
                                  : nullptr;
}

Partition partition(const Graph& graph, const GroupingRules& rules) {
  return Grouping(graph, rules).run();
}

}  // namespace kiln
