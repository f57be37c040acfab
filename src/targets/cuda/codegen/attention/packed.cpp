#include "targets/cuda/codegen/attention/packed.h"

#include "passes/rewriter.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/families.h"

namespace kiln::cuda {

std::optional<Graph> add_tile_lists(const Graph& graph, const Gpu& gpu) {
  const auto needs_list = [&](Value node) {
    return node->is_packed_attention() && contains(families_for(node, gpu), &flash_wgmma_family());
  };
  if (std::ranges::none_of(graph.nodes(), needs_list)) return std::nullopt;
  return Rewriter::rebuild(
      graph, gpu.options.passes.builder_options(), [&](Rewriter& b, Value old) {
        if (!needs_list(old)) return b.copy(old);
        const Value term = terms_of(old)[0];
        const Dim most = term->dim(0) * ceil_div(term->dim(2), kPackedTileRows);
        Values operands = mapped(old->inputs, [&](Value x) { return b[x]; });
        operands.push_back(b.add(op::TileList{kPackedTileRows}, {b[offsets_of(old)]},
                                 {DType::I32, {1 + most, op::TileList::kColumns}}));
        return b.add(old->op, operands, old->type);
      });
}

}  // namespace kiln::cuda
