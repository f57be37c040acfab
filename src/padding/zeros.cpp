#include "padding/zeros.h"

#include "padding/sequences.h"
#include "padding/terms.h"
#include "passes/pipeline.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::padding {
namespace {

/// Outside the region, tokens are known by their sizes. A fixed length could be any other size too.
std::optional<TokenAxes> tokens_of(Value output, const Region& region, bool is_only_region) {
  if (region.axes[output->id]) return region.axes[output->id];
  const bool is_of_region =
      region.is_late[output->id] || (is_only_region && is_float(output->dtype()));
  if (!is_of_region || output->rank() < 2 || output->dim(0) != region.batch ||
      region.length.is_constant())
    return std::nullopt;
  const auto axis =
      std::ranges::find(output->shape().begin() + 1, output->shape().end(), region.length);
  if (axis == output->shape().end()) return std::nullopt;
  return token_axes_of(output->shape(), static_cast<int>(axis - output->shape().begin()));
}

/// Such a model runs at only one length, but its sizes do not say so, and no mask would be found.
void refuse_fixed_keys_with_open_queries(const Graph& plain) {
  for (const Value node : plain.nodes()) {
    if (!node->is<op::Attention>() || !KeyMask::of(node)) continue;
    const Value q = node->inputs[0], k = node->inputs[1];
    if (q->dim(-2).is_constant() || !k->dim(-2).is_constant() ||
        inputs_behind({q}) != inputs_behind({k}))
      continue;
    reject(
        "{}: the export has fixed its number of keys at {}, so padded_outputs=\"zeros\" needs the "
        "inputs' length to be fixed too",
        plain.origin_of(node), k->dim(-2).offset());
  }
}

}  // namespace

std::optional<Graph> zero_padded_outputs(const Graph& imported, const std::vector<int>& outputs) {
  const auto may_attend = [](Value node) { return node->is<op::Attention, op::Softmax>(); };
  if (outputs.empty() || std::ranges::none_of(imported.nodes(), may_attend)) return std::nullopt;
  const std::optional<Graph> plain = with_plain_terms(optimise(imported, {}));
  if (!plain) return std::nullopt;
  refuse_fixed_keys_with_open_queries(*plain);
  const auto regions = mapped(find_masked_attentions(*plain),
                              [&](const auto& attentions) { return Region(*plain, attentions); });

  // A graph of just the masks, each in the shape of its output.
  std::vector<int> masked;
  const Graph masks = Rewriter::rebuild(
      *plain, {.merge_duplicates = true}, &Rewriter::copy, [&](Rewriter& b, Values& own) {
        own.clear();
        for (const Region& region : regions) {
          for (const int number : outputs) {
            const Value output = plain->outputs[number];
            const auto axes = tokens_of(output, region, regions.size() == 1);
            const auto is_inside = [&](const Region& x) { return x.axes[output->id].has_value(); };
            if (!axes || (!is_inside(region) && std::ranges::any_of(regions, is_inside))) continue;
            masked.push_back(number);
            own.push_back(
                TokenLayout(output->shape(), *axes).spread(b, find_live_tokens(b, region.masks)));
          }
        }
      });
  if (masked.empty()) return std::nullopt;

  Graph result = imported.empty_like();
  Builder b(result, {.fold_constants = false});
  // Adds a graph's nodes, with these in place of its inputs, and returns its outputs.
  const auto append = [&](const Graph& graph, const Values& inputs) {
    Values copies(graph.size());
    for (const Value own : graph.inputs) {
      const auto given = std::ranges::find(inputs, own->op, &Node::op);
      if (given != inputs.end()) copies[own->id] = *given;
    }
    const auto copy_of = [&](Value old) { return copies[old->id]; };
    for (const Value old : graph.nodes()) {
      if (copy_of(old)) continue;
      b.origins = old->origins;
      copies[old->id] = b.add(old->op, mapped(old->inputs, copy_of), old->type);
      if (inputs.empty()) copies[old->id]->aliases = old->aliases;
    }
    return mapped(graph.outputs, copy_of);
  };
  result.outputs = append(imported, {});
  const Values are_live = append(masks, result.inputs);
  for (size_t i = 0; i < masked.size(); ++i) {
    Value& output = result.outputs[masked[i]];
    b.origins = output->origins;
    output = b.apply(ScalarOp::Select, {are_live[i], output, 0.0});
  }
  return result;
}

}  // namespace kiln::padding
