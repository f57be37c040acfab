#include "passes/rewriter.h"

#include <utility>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/progress.h"

namespace kiln {
namespace {

/// Credits the nodes made since `root` with the ONNX nodes of the pattern that they replace.
void inherit_origins(Value root, Value replacement) {
  constexpr size_t kLargestPattern = 48;
  if (replacement->id < root->id) return;
  Values made = {replacement}, kept, replaced = {root};
  for (size_t i = 0; i < made.size(); ++i) {
    for (const Value operand : made[i]->inputs)
      find_or_append(operand->id > root->id ? made : kept, operand);
  }
  Origins origins;
  for (size_t i = 0; i < std::min(replaced.size(), kLargestPattern); ++i) {
    add_origins(origins, replaced[i]->origins);
    for (const Value operand : replaced[i]->inputs) {
      if (!operand->inputs.empty() && !contains(kept, operand)) find_or_append(replaced, operand);
    }
  }
  for (const Value node : made) add_origins(node->origins, origins);
}

}  // namespace

Rewriter::Rewriter(const Graph& old, Graph& fresh, Options options, const Translate& translate)
    : Builder(fresh, options),
      translate_(translate),
      old_uses_(old.use_counts()),
      translated_(old.size()) {}

Graph Rewriter::rebuild(const Graph& graph, Options options, const Translate& translate,
                        const Finish& finish) {
  report_progress("Optimising");
  Graph result = graph.empty_like();
  Rewriter rewriter(graph, result, options, translate);
  for (const Value node : joined(graph.inputs, graph.nodes())) rewriter[node];
  result.outputs = mapped(graph.outputs, [&](Value output) { return rewriter[output]; });
  if (finish) finish(rewriter, result.outputs);
  result.remove_dead_nodes();
  return result;
}

Value Rewriter::operator[](Value old) {
  if (translated_[old->id]) return translated_[old->id];
  const Origins outer = std::exchange(origins, old->origins);
  const Value value = translated_[old->id] = translate_(*this, old);
  origins = outer;
  add_aliases(value->aliases, old->aliases);
  uses_.resize(std::max<size_t>(uses_.size(), value->id + 1));
  uses_[value->id] += old_uses_[old->id];
  return value;
}

Value Rewriter::copy(Value old) {
  return add(old->op, mapped(old->inputs, [&](Value operand) { return (*this)[operand]; }),
             old->type);
}

Graph rewrite(const Graph& graph, const Rules& rules, Builder::Options options) {
  // A round carries a change forward through the whole graph, so few are needed.
  constexpr int kMostRounds = 12;
  bool changed = false;
  const Rewriter::Translate translate = [&](Rewriter& b, Value old) {
    Value node = b.copy(old);
    for (const Rule rule : rules) {
      const Value replacement = rule(b, node);
      if (!replacement || replacement == node) continue;
      ensure(replacement->type == node->type, "a rule changed a type");
      inherit_origins(node, replacement);
      node = replacement;
      changed = true;
    }
    return node;
  };
  Graph result = Rewriter::rebuild(graph, options, translate);
  for (int round = 1; std::exchange(changed, false) && round < kMostRounds; ++round) {
    result = Rewriter::rebuild(result, options, translate);
  }
  return result;
}

}  // namespace kiln
