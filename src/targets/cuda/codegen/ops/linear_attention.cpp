// Linear attention, on kernels/ops/linear_attention.cuh.

#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

struct LinearAttentionFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::LinearAttention>(); }

  Variants variants(StepBuilder& b, const FusedOp& fused) const override {
    using enum op::LinearAttention::Operand;
    constexpr int kThreads = 128, kLanes = 8;
    // A token waits for the one before, through two reductions across a column's lanes.
    constexpr int kTokenNanoseconds = 150;
    const Value node = fused.anchor->node, queries = node->inputs[Queries],
                values = node->inputs[Values];
    const Dim batch = queries->dim(0), length = queries->dim(1),
              outputs = maximum(queries->dim(2), values->dim(2));
    ProblemLauncher launcher(b, "ops/linear_attention", kThreads, node->dtype());
    launcher.config.set_int("LANES", kLanes)
        .set_bool("CORRECTS", node->as<op::LinearAttention>()->corrects)
        .set_int("DEPTH", queries->dim(3))
        .set_int("WIDTH", values->dim(3))
        .set_int("QUERY_HEADS", queries->dim(2))
        .set_int("KEY_HEADS", node->inputs[Keys]->dim(2))
        .set_int("HEADS", values->dim(2))
        .set_int("OUTPUT_HEADS", outputs)
        .set_int("DECAYS", node->inputs[Decay]->dim(3));
    launcher.add_tensors(*fused.anchor);
    launcher.add_numbers({batch, length});
    Variant variant = launcher.variant(
        {{"recur", batch * outputs * ceil_div(values->dim(3), kThreads / kLanes)}});
    variant.nanoseconds += length * kTokenNanoseconds;
    return {variant};
  }
};

}  // namespace

const KernelFamily& linear_attention_family() { return instance_of<LinearAttentionFamily>(); }

}  // namespace kiln::cuda
