// What is made of the offsets of packed sequences, on kernels/ops/segments.cuh.

#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

/// `function` has a CTA for each run of so many segments.
Variant segments_variant(StepBuilder& b, const Anchor& anchor, std::string_view function,
                         int threads, int segments_per_block) {
  const Value node = anchor.node;
  const Dim segments = node->inputs[0]->dim(0) - 1;
  const auto* list = node->as<op::TileList>();
  ProblemLauncher launcher(b, "ops/segments", threads, node->dtype());
  launcher.config.set_int("TILE_ROWS", list ? list->rows : 1);
  launcher.add_tensors(anchor);
  launcher.add_numbers({segments});
  return launcher.variant({{function, ceil_div(segments, segments_per_block)}});
}

struct SegmentIdsFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::SegmentIds>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreads = 128;
    return {segments_variant(b, *op.anchor, "fill_ids", kThreads, 1)};
  }
};

struct TileListFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::TileList>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kWarp = 32;
    return {segments_variant(b, *op.anchor, "list_tiles", kWarp, kWarp)};
  }
};

}  // namespace

const KernelFamily& segment_ids_family() { return instance_of<SegmentIdsFamily>(); }
const KernelFamily& tile_list_family() { return instance_of<TileListFamily>(); }

}  // namespace kiln::cuda
