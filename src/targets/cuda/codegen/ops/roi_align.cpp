// RoiAlign, on kernels/ops/roi_align.cuh.

#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

struct RoiAlignFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::RoiAlign>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr int kThreads = 128;
    const Value node = op.anchor->node, images = node->inputs[0];
    const op::RoiAlign& align = *node->as<op::RoiAlign>();
    ProblemLauncher launcher(b, "ops/roi_align", kThreads, node->dtype());
    launcher.config.set_int("RATIO", align.ratio)
        .set_bool("IS_CENTRED", align.is_centred)
        .set_bool("AVERAGES", align.averages);
    launcher.add_tensors(*op.anchor);
    launcher.add_numbers({images->dim(0), images->dim(1), images->dim(2), node->dim(0),
                          node->dim(1), node->dim(2), node->dim(3)});
    return {launcher.variant({{"pool_bins", ceil_div(node->type.count(), kThreads)}})};
  }
};

}  // namespace

const KernelFamily& roi_align_family() { return instance_of<RoiAlignFamily>(); }

}  // namespace kiln::cuda
