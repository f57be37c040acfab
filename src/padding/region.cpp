#include "padding/region.h"

#include "support/algorithm.h"

namespace kiln::padding {
namespace {

/// Of an attention's Q, K and V, and of its result.
constexpr int kOperandTokens = 2, kResultTokens = 1;

}  // namespace

std::vector<std::vector<KeyMask>> find_masked_attentions(const Graph& graph) {
  std::vector<std::vector<KeyMask>> groups;
  // A cross-attention may have as many queries as keys too, but they follow other attentions.
  std::vector<int> last_attention(graph.size(), -1);
  for (const Value node : graph.nodes()) {
    int& last = last_attention[node->id];
    for (const Value x : node->inputs) last = std::max(last, last_attention[x->id]);
    if (!node->is<op::Attention>()) continue;
    last = node->id;
    const Value q = node->inputs[0], k = node->inputs[1];
    const auto mask = KeyMask::of(node);
    if (!mask || q->dim(kOperandTokens) != k->dim(kOperandTokens) || node->type.count() == 0 ||
        last_attention[q->id] != last_attention[k->id])
      continue;
    const auto group = std::ranges::find_if(groups, [&](const std::vector<KeyMask>& others) {
      const Value other = others[0].attention();
      return others[0].inputs() == mask->inputs() && other->dim(0) == node->dim(0) &&
             other->dim(kResultTokens) == node->dim(kResultTokens);
    });
    (group == groups.end() ? groups.emplace_back() : *group).push_back(*mask);
  }
  return groups;
}

bool is_tokenwise(Value node, const TokenAxes& axes) {
  const bool has_weights = node->is<op::MatMul>() && node->inputs[1]->rank() == 2;
  const bool can_be_packed =
      node->is_view() || has_weights ||
      node->is<op::Elementwise, op::Concat, op::Gather, op::Reduce, op::Softmax, op::Norm>();
  if (!can_be_packed || node->has_extern_kernel()) return false;
  return std::ranges::all_of(sequence(0, static_cast<int>(node->inputs.size())), [&](int i) {
    const auto own = axes_in_operand(node, i, axes);
    if (!own || node->is<op::Broadcast>()) return own.has_value();
    if (has_weights && i > 0) return own->is_empty();
    return own->is_like(axes) || (node->is<op::Gather>() && i == 0 && own->is_empty());
  });
}

Region::Region(const Graph& graph, const std::vector<KeyMask>& attentions)
    : batch(attentions[0].attention()->dim(0)),
      length(attentions[0].attention()->dim(kResultTokens)),
      axes(graph.size()),
      is_late(graph.size()),
      is_gated(graph.size()) {
  auto next = attentions.begin();
  for (const Value node : graph.nodes()) {
    is_late[node->id] = !is_early(node->inputs);
    const KeyMask* mask =
        next != attentions.end() && next->attention() == node ? &*next++ : nullptr;
    const bool attends = mask && is_early(mask->parts());
    if (attends) {
      masks.push_back(*mask);
      axes[node->id] = token_axes_of(node->shape(), kResultTokens);
      is_late[node->id] = true;
    } else if (joins(node)) {
      continue;
    }
    for (int i = 0; i < std::ssize(node->inputs); ++i) {
      const Value x = node->inputs[i];
      const bool is_own =
          attends && i < 3 && axes[x->id] == token_axes_of(x->shape(), kOperandTokens);
      if (axes[x->id] && !is_own && !obstacle && !reads_safely(node, i)) obstacle = node;
    }
  }
  for (const Value output : graph.outputs) {
    if (!axes[output->id] || obstacle || find_gate(output, 0)) continue;
    obstacle = output;
    obstacle_is_output = true;
  }
}

const KeyMask* Region::mask_of(Value attention) const {
  const auto found = std::ranges::find(masks, attention, &KeyMask::attention);
  return found == masks.end() ? nullptr : &*found;
}

bool Region::is_early(const Values& values) const {
  return std::ranges::none_of(values, [&](Value x) -> bool { return is_late[x->id]; });
}

bool Region::joins(Value node) {
  std::optional<TokenAxes> own;
  for (int i = 0; i < std::ssize(node->inputs); ++i) {
    const std::optional<TokenAxes>& of_operand = axes[node->inputs[i]->id];
    if (!of_operand) continue;
    const auto found = axes_in_result(node, i, *of_operand);
    if (!found || (own && own != found)) return false;
    own = found;
  }
  if (own && is_tokenwise(node, *own)) axes[node->id] = own;
  return axes[node->id].has_value();
}

// Any early value would be right as a gate, as a run looks at where it is zero. But only one that
// is made of the mask is likely to be zero at all the padding.
std::optional<PartialRead> Region::as_gate(Value reader, int operand,
                                           const TokenAxes& of_gate) const {
  PartialRead read{PartialRead::Gate, reader, of_gate, reader->inputs[operand]};
  if (is_late[read.gate->id]) return std::nullopt;
  while (read.gate->is_view()) {
    const auto beneath = axes_in_operand(read.gate, 0, read.axes);
    if (!beneath) break;
    if (!beneath->is_like(read.axes)) return std::nullopt;
    read.gate = read.gate->inputs[0];
    read.axes = *beneath;
  }
  const Values inputs = inputs_behind({read.gate});
  const bool is_of_mask = std::ranges::find_first_of(inputs, masks[0].inputs()) != inputs.end();
  return is_of_mask ? std::optional(read) : std::nullopt;
}

bool Region::find_gate(Value node, int depth) {
  constexpr int kFarthestGate = 8;
  if (is_gated[node->id]) return true;
  if (depth == kFarthestGate || node->is<op::Attention>()) return false;
  const Values& in = node->inputs;
  const auto is_inside = [&](Value x) { return axes[x->id].has_value(); };
  std::optional<PartialRead> read;
  if (node->applies(ScalarOp::Mul)) {
    read = as_gate(node, is_inside(in[0]) ? 1 : 0, axes[node->id].value());
  } else if (node->applies(ScalarOp::Select) && is_inside(in[1]) != is_inside(in[2])) {
    read = as_gate(node, 0, axes[node->id].value());
    if (read) read->reads_where_zero = is_inside(in[2]);
  }
  if (read) reads.push_back(*read);
  // It is not worth running a matmul on the padding for a gate that lies before it.
  is_gated[node->id] = read || (!node->is<op::MatMul>() && std::ranges::all_of(in, [&](Value x) {
                         return !is_inside(x) || find_gate(x, depth + 1);
                       }));
  return is_gated[node->id];
}

std::optional<PartialRead> Region::partial_read(Value reader, int operand) const {
  const Value x = reader->inputs[operand];
  const TokenAxes& own = axes[x->id].value();
  const int axis = own.length.value().axis;
  if (reader->is<op::Slice>() && x->dim(axis) == length && reader->dim(axis) == 1)
    return PartialRead{PartialRead::Position, reader, own};
  if (reader->is<op::Gather>() && operand == 0 &&
      reader->as<op::Gather>()->sources[axis] == op::Gather::kIndexed &&
      is_early(sublist(reader->inputs, 1, reader->inputs.size())))
    return PartialRead{PartialRead::Indices, reader, own};
  // A masked sum, written as [batch, 1, length] times [batch, length, features] or the other way.
  if (reader->is<op::MatMul>() && operand < 2 && own == token_axes_of(x->shape(), 2 - operand) &&
      x->rank() == 3 && reader->inputs[1 - operand]->rank() == 3)
    return as_gate(reader, 1 - operand,
                   token_axes_of(reader->inputs[1 - operand]->shape(), 1 + operand));
  const auto mask = operand == 1 || operand == 2 ? KeyMask::of(reader) : std::nullopt;
  if (mask && is_early(mask->parts()) && own == token_axes_of(x->shape(), kOperandTokens))
    return PartialRead{PartialRead::Keys, reader, own};
  return std::nullopt;
}

bool Region::reads_safely(Value reader, int operand) {
  if (find_gate(reader->inputs[operand], 0)) return true;
  const auto read = partial_read(reader, operand);
  if (read && (reads.empty() || reads.back().reader != reader)) reads.push_back(*read);
  return read.has_value();
}

}  // namespace kiln::padding
