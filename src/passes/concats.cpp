#include "passes/match.h"
#include "passes/rules.h"
#include "support/algorithm.h"

namespace kiln {
namespace {

/// With other widths, the parts would not lie in whole vectors.
constexpr int kAlignment = 8;

bool joins_channels(Value node) {
  const auto* concat = node->as<op::Concat>();
  return concat && node->rank() > 2 && concat->axis == node->rank() - 1;
}

Values parts_of(Value node) {
  while (node->is<op::Reshape>() && node->inputs[0]->rank() > 0 &&
         node->inputs[0]->dim(-1) == node->dim(-1))
    node = node->inputs[0];
  if (!joins_channels(node)) return {node};
  Values parts;
  for (const Value operand : node->inputs) parts = joined(std::move(parts), parts_of(operand));
  return parts;
}

/// For each node, whether it is the end of some work that could store it anywhere: a convolution, a
/// pooling or a Resize.
std::vector<bool> find_epilogues(const Graph& graph) {
  std::vector<bool> is_epilogue(graph.size());
  for (const Value node : graph.nodes()) {
    const bool follows =
        node->is<op::Elementwise, op::Slice, op::Reshape, op::Transpose>() &&
        std::ranges::any_of(node->inputs, [&](Value x) -> bool { return is_epilogue[x->id]; });
    is_epilogue[node->id] = follows || node->has_windows() ||
                            (node->is<op::Gather>() && node->rank() > 3 && is_float(node->dtype()));
  }
  return is_epilogue;
}

class Filling {
 public:
  explicit Filling(const Graph& graph)
      : graph_(graph),
        is_static_(find_static_nodes(graph)),
        is_epilogue_(find_epilogues(graph)),
        is_windowed_(graph.size()),
        places_(graph.size()),
        latest_(graph.size()) {
    for (const Value node : graph.nodes()) {
      if (node->has_windows()) is_windowed_[node->inputs[0]->id] = true;
    }
    // Later ones come first, so that DenseNet's earlier Concats turn out to be slices of its last.
    for (auto node = graph.nodes().rbegin(); node != graph.nodes().rend(); ++node) {
      if (joins_channels(*node) && !is_static_[(*node)->id]) find_place(*node);
    }
  }

  Graph run(Builder::Options options) {
    return Rewriter::rebuild(graph_, options, [&](Rewriter& b, Value old) {
      const Place& place = places_[old->id];
      if (!place.whole) return b.copy(old);
      if (!joins_channels(old)) fill(b, place, b.copy(old));
      if (old == place.whole) copy_other_parts(b, old);
      // The two may spell a size differently, which a reshape hides only in what is dense.
      const Value whole = latest_[place.whole->id];
      Shape shape = old->shape();
      shape.back() = whole->dim(-1);
      const Value own =
          b.slice(b.reshape(whole, shape), old->rank() - 1, place.start, old->dim(-1));
      // Nothing may be left to read those views.
      Aliases aliases = old->aliases;
      for (Value view = own; view != whole; view = view->inputs[0])
        aliases = aliases_beneath(*view, aliases);
      add_aliases(whole->aliases, aliases);
      return own;
    });
  }

 private:
  struct Place {
    Value whole = nullptr;
    Dim start;

    bool operator==(const Place&) const = default;
  };

  /// Calls `visit` with each part of `concat`, and its place if the first lies at `place`.
  static void for_each_part(Value concat, Place place,
                            const std::function<void(Value, const Place&)>& visit) {
    for (const Value part : parts_of(concat)) {
      visit(part, place);
      place.start += part->dim(-1);
    }
  }

  void find_place(Value concat) {
    const Values parts = parts_of(concat);
    const Place first = places_[parts[0]->id];
    bool is_slice = first.whole != nullptr;
    for_each_part(concat, first,
                  [&](Value part, const Place& place) { is_slice &= places_[part->id] == place; });
    if (!is_slice && !is_worth_filling(concat, parts)) return;
    places_[concat->id] = is_slice ? first : Place{concat, 0};
    for_each_part(concat, places_[concat->id], [&](Value part, const Place& place) {
      if (can_move(part)) places_[part->id] = place;
    });
  }

  bool can_move(Value part) const {
    return !places_[part->id].whole && !part->is<op::Input>() && !is_static_[part->id];
  }

  /// A part that is no epilogue costs a copy, unless the result would have to be stored anyway.
  bool is_worth_filling(Value concat, const Values& parts) const {
    const auto is_free = [&](Value part) { return is_epilogue_[part->id] && can_move(part); };
    const auto is_aligned = [](Value part) {
      return is_fixed(part->dim(-1), INT32_MAX) && part->dim(-1).offset() % kAlignment == 0;
    };
    return parts.size() > 1 && std::ranges::all_of(parts, is_aligned) &&
           (is_windowed_[concat->id] ? std::ranges::any_of(parts, is_free)
                                     : std::ranges::all_of(parts, is_free));
  }

  void fill(Rewriter& b, const Place& place, Value part) {
    Value& latest = latest_[place.whole->id];
    Shape shape = place.whole->shape();
    shape.back() = part->dim(-1);
    part = b.reshape(part, shape);
    latest = b.add(op::Fill{place.start}, latest ? Values{part, latest} : Values{part},
                   place.whole->type);
  }

  /// The parts that lie elsewhere.
  void copy_other_parts(Rewriter& b, Value whole) {
    for_each_part(whole, {whole, 0}, [&](Value part, const Place& place) {
      if (places_[part->id] != place) fill(b, place, b[part]);
    });
  }

  const Graph& graph_;
  std::vector<bool> is_static_, is_epilogue_, is_windowed_;
  std::vector<Place> places_;
  Values latest_;  // For each whole, its last Fill so far.
};

/// A roll is a slice of two copies, one after the other. As views, it costs its reader one load
/// where a Concat has two, so rolls along several axes do not multiply the loads. Along the last
/// axis it stays a Concat, whose parts an epilogue can find.
Value roll_as_views(Rewriter& b, Value node) {
  const auto* concat = node->as<op::Concat>();
  if (!concat || node->inputs.size() != 2 || concat->axis == node->rank() - 1 ||
      !std::ranges::all_of(node->inputs, &Node::is<op::Slice>))
    return nullptr;
  const int axis = concat->axis;
  const Value tail = node->inputs[0], head = node->inputs[1], whole = head->inputs[0];
  op::Slice from{Shape(node->rank(), 0), Shape(node->rank(), 1)};
  if (tail->inputs[0] != whole || whole->shape() != node->shape() || *head->as<op::Slice>() != from)
    return nullptr;
  from.starts[axis] = head->dim(axis);
  if (*tail->as<op::Slice>() != from) return nullptr;
  Shape copies = node->shape(), twice = copies;
  copies.insert(copies.begin() + axis, 2);
  twice[axis] *= 2;
  return b.add(from, {b.reshape(b.broadcast(b.unsqueeze(whole, {axis}), copies), twice)},
               node->type);
}

}  // namespace

Graph fill_concats(const Graph& graph, Builder::Options options) {
  return Filling(graph).run(options);
}

Rules roll_rules() { return {roll_as_views}; }

bool appends_to_input(Value output) {
  const auto* concat = output->as<op::Concat>();
  return concat && !output->has_extern_kernel() &&
         product(sublist(output->shape(), 0, concat->axis)) == 1 &&
         output->inputs[0]->is<op::Input>() &&
         !output->inputs[0]->dim(concat->axis).is_constant() &&
         !std::ranges::all_of(output->inputs, &Node::is<op::Input, op::Constant>);
}

Graph fill_appended(const Graph& graph, Builder::Options options) {
  return Rewriter::rebuild(graph, options, [&](Rewriter& b, Value old) {
    if (!appends_to_input(old) || !contains(graph.outputs, old)) return b.copy(old);
    Value whole = nullptr;
    Dim start = 0;
    for (const Value operand : old->inputs) {
      const Value part = b.reshape(b[operand], {operand->type.count()});
      whole = b.add(op::Fill{start}, whole ? Values{part, whole} : Values{part},
                    {old->dtype(), {old->type.count()}});
      start += part->dim(0);
    }
    return b.reshape(whole, old->shape());
  });
}

}  // namespace kiln
