#include "program/compiled_graph.h"

#include "ir/products.h"
#include "padding/batch_invariance.h"
#include "padding/remove_padding.h"
#include "support/algorithm.h"
#include "support/error.h"
#include "support/log.h"

namespace kiln {
namespace {

std::string explain(const padding::Obstacle& obstacle, const CompileOptions& options) {
  using enum padding::Obstacle::Kind;
  if (obstacle.kind == Disabled) return "the pass remove_padding is off";
  if (obstacle.kind == Reader) return fmt::format("{} reads padded positions", obstacle.node);
  if (obstacle.kind == LesserMask)
    return fmt::format(
        "large scores could outweigh the mask of {}, and batch_invariant redoes no run",
        obstacle.node);
  if (options.padded_outputs == PaddedOutputs::Zeros)
    return fmt::format("a later graph reads the padded positions of {}", obstacle.node);
  return fmt::format(
      "the padded positions of {} are results; padded_outputs=\"zeros\" (--padded-outputs zeros) "
      "would allow it",
      obstacle.node);
}

std::vector<Dim> multiplications_of(const Graph& graph) {
  const std::vector<bool> reads_input = graph.depends_on(&Node::is<op::Input>);
  std::vector<Dim> counts;
  for (const Value node : graph.nodes()) {
    if (node->is_matmul() && reads_input[node->id])
      counts.push_back(node->type.count() * terms_per_sum(node));
  }
  return counts;
}

}  // namespace

CompiledGraph::CompiledGraph(const Graph& prepared, const CompileOptions& options,
                             const PackingRule& rule, const Compile& compile) {
  if (options.target == Target::Ref) {
    padded_ = compile(prepared);
    return;
  }
  std::optional<Graph> invariant;
  if (options.batch_invariant)
    invariant = padding::sum_open_axes_in_float64(prepared, options.passes.builder_options());
  const Graph& graph = invariant ? *invariant : prepared;
  const padding::PackedGraph packed =
      padding::remove_padding(graph, options.passes, options.batch_invariant);
  const std::string refusal =
      options.passes.has(Pass::FuseAttention) ? rule.refusal : "the pass fuse_attention is off";
  for (const std::optional<padding::Obstacle>& obstacle : packed.obstacles) {
    const std::string reason = !refusal.empty() ? refusal
                               : obstacle       ? explain(*obstacle, options)
                                                : "";
    find_or_append(remarks_, reason.empty() ? std::string(kRemoved) : "kept, as " + reason);
  }
  if (!packed.graph || (!refusal.empty() && !options.batch_invariant)) {
    padded_ = compile(graph);
    return;
  }

  checks_ = packed.checks;
  // The two forms round differently, so batch invariance needs one for every size.
  if (rule.least_flops > 0 && !options.batch_invariant) {
    products_ = multiplications_of(graph);
    least_flops_ = rule.least_flops;
  }
  const bool is_fixed = static_extents(products_).has_value();
  if (!is_fixed || is_large({})) packed_ = compile(*packed.graph);
  if (!is_fixed || !packed_ || checks_ > 0) padded_ = compile(graph);
}

bool CompiledGraph::is_large(SizeValues sizes) const {
  double flops = 0;
  for (const Dim& count : products_) flops += 2 * static_cast<double>(count.evaluate(sizes));
  return flops >= least_flops_ * static_cast<double>(products_.size());
}

void CompiledGraph::run(Session& session, SizeValues sizes, const std::vector<Tensor>& inputs,
                        const std::vector<Tensor>& outputs) const {
  if (!packed_ || !is_large(sizes)) return session.run(padded_, sizes, inputs, outputs);
  if (checks_ == 0) return session.run(packed_, sizes, inputs, outputs);
  const std::vector<Tensor> checks =
      mapped(sequence(0, checks_), [&](int) { return session.allocate(DType::Bool, {}); });
  session.run(packed_, sizes, inputs, joined(outputs, checks));
  const auto holds = [&](const Tensor& check) {
    return session.on_host(check).values<int64_t>()[0] != 0;
  };
  if (std::ranges::all_of(checks, holds)) return;
  log(LogLevel::Debug, "the scores may outweigh the mask, so the run is redone with its padding");
  session.run(padded_, sizes, inputs, outputs);
}

}  // namespace kiln
