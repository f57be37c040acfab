#include "generate/state_forms.h"

#include "ir/linear_attention.h"
#include "kernel/indexing.h"
#include "support/algorithm.h"

namespace kiln::generate {
namespace {

/// An element of a value, and where it comes from.
struct Trail {
  /// Moves to the operand that it is a copy of, but for rounding. False if there is none, or if the
  /// coordinates do not tell which part of a concat it is.
  bool step_back() {
    if (node->is_view()) {
      at = through_view(node, at);
    } else if (const auto* concat = node->as<op::Concat>()) {
      return step_into_part(concat->axis);
    } else if (!node->applies(ScalarOp::Cast) || !is_float(node->dtype()) ||
               !is_float(node->inputs[0]->dtype())) {
      return false;
    }
    node = node->inputs[0];
    return true;
  }

  /// The values that it passes, from this one back.
  Values go_to_source() {
    Values passed = {node};
    while (step_back()) passed.push_back(node);
    return passed;
  }

  /// Whether its row-major position is that of `other` in `shape`.
  bool lies_as(const Shape& shape, const Coordinates& other) const {
    return expand_remainders(flatten(node->shape(), at) - flatten(shape, other)) == 0;
  }

  Value node;
  Coordinates at;

 private:
  bool step_into_part(int axis) {
    Dim place = at[axis];
    for (const Value part : node->inputs) {
      if (is_nonnegative(place) && is_less(place, part->dim(axis))) {
        at[axis] = place;
        node = part;
        return true;
      }
      place = place - part->dim(axis);
    }
    return false;
  }
};

std::optional<StateForm> as_linear_attention(const Decoder::State& state, const Graph& graph) {
  const Values from_next = Trail{state.next, variables_over(state.next->shape())}.go_to_source();
  const Value node = from_next.back();
  if (!node->is<op::LinearAttention>()) return std::nullopt;
  const LinearAttentionSizes sizes(node);
  if (sizes.sequences != 1 || sizes.length != 1) return std::nullopt;

  // Each element of the first state must be the same element of the last state of the step before.
  const Value first = node->inputs[op::LinearAttention::State];
  const Coordinates own = variables_over(first->shape());
  Trail trail{first, own};
  const Values to_input = trail.go_to_source();
  if (trail.node != state.input) return std::nullopt;
  trail.node = state.next;
  trail.go_to_source();
  if (trail.node != node || !trail.lies_as(first->shape(), own)) return std::nullopt;

  // The states between the tokens of a step are never stored, so nothing else may read them.
  const std::vector<int> uses = graph.use_counts();
  const auto is_private = [&](Value x) { return x == node || uses[x->id] == 1; };
  const auto reads_state = [&](Value reader) {
    const auto* slice = reader->as<op::Slice>();
    const bool reads_outputs =
        slice && slice->steps[0] == 1 && is_nonnegative(slice->starts[0] - sizes.state_rows());
    return contains(reader->inputs, node) && !reads_outputs && !contains(from_next, reader);
  };
  if (!std::ranges::all_of(joined(to_input, from_next), is_private) ||
      std::ranges::any_of(graph.nodes(), reads_state))
    return std::nullopt;
  return StateForm{StateForm::LinearAttention, state.input, node};
}

std::optional<StateForm> as_window(const Decoder::State& state, int axis) {
  constexpr int64_t kLongestWindow = 32;
  const Shape& shape = state.input->shape();
  if (!is_fixed(shape[axis], kLongestWindow)) return std::nullopt;
  const int64_t last = shape[axis].offset() - 1;
  const auto entry = [&](int64_t number) {
    Coordinates at = variables_over(shape);
    at[axis] = number;
    return at;
  };
  for (int64_t number = 0; number < last; ++number) {
    Trail trail{state.next, entry(number)};
    trail.go_to_source();
    if (trail.node != state.input || !trail.lies_as(shape, entry(number + 1))) return std::nullopt;
  }
  const Shape entry_shape = collapsed(shape, {axis});
  Value newest = nullptr;
  Trail trail{state.next, entry(last)};
  do {
    if (trail.node->type.count() == product(entry_shape) && trail.lies_as(entry_shape, entry(0)))
      newest = trail.node;
  } while (trail.step_back());
  if (!newest) return std::nullopt;
  return StateForm{StateForm::Window, state.input, newest, axis};
}

StateForm form_of(const Decoder::State& state, const Graph& graph) {
  if (const auto form = as_linear_attention(state, graph)) return *form;
  // Any state is a window of one entry along an axis of size 1, so longer axes are tried first.
  for (const bool is_single : {false, true}) {
    for (int axis = 0; axis < state.input->rank(); ++axis) {
      if ((state.input->dim(axis) == 1) != is_single) continue;
      if (const auto form = as_window(state, axis)) return *form;
    }
  }
  return {StateForm::Recurrence, state.input, state.next};
}

}  // namespace

std::vector<StateForm> find_state_forms(const Decoder& decoder) {
  std::vector<StateForm> forms =
      mapped(decoder.states, [&](const auto& state) { return form_of(state, decoder.graph); });
  // A window is known for all of a step's tokens only once its entries are. So they must follow
  // from no window whose own entries come as late. For each node, this has the latest that it
  // needs.
  std::vector<int> latest_entries(decoder.graph.size(), -1);
  for (const StateForm& form : forms) {
    if (form.kind == StateForm::Window) latest_entries[form.input->id] = form.node->id;
  }
  for (const Value node : decoder.graph.nodes()) {
    for (const Value operand : node->inputs)
      latest_entries[node->id] = std::max(latest_entries[node->id], latest_entries[operand->id]);
  }
  for (size_t i = 0; i < forms.size(); ++i) {
    if (forms[i].kind == StateForm::Window &&
        latest_entries[forms[i].node->id] >= forms[i].node->id)
      forms[i] = {StateForm::Recurrence, forms[i].input, decoder.states[i].next};
  }
  return forms;
}

}  // namespace kiln::generate
