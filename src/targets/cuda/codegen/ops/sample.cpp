// The sampler, on kernels/ops/sample.cuh.

#include <bit>

#include "ir/sampling.h"
#include "targets/cuda/codegen/ops/problem_launcher.h"

namespace kiln::cuda {
namespace {

struct SampleFamily final : KernelFamily {
  bool serves(Value node) const override { return node->is<op::Sample>(); }

  Variants variants(StepBuilder& b, const FusedOp& op) const override {
    constexpr uint64_t kLogitsPerThread = 32;
    const Value logits = op.anchor->node->inputs[0];
    const uint64_t threads =
        std::clamp<uint64_t>(std::bit_ceil(logits->dim(1).offset() / kLogitsPerThread), 32, 1024);
    ProblemLauncher launcher(b, "ops/sample", static_cast<int>(threads), logits->dtype());
    launcher.config.set_int("VOCABULARY", logits->dim(1))
        .set_real("FULL_WEIGHT", kFullWeight)
        .set_real("VANISHING_GAP", kVanishingGap);
    launcher.add_tensors(*op.anchor);
    launcher.add_temporary(logits->type.count() * size_of(DType::F32));
    return {launcher.variant({{"choose_tokens", logits->dim(0)}})};
  }
};

}  // namespace

const KernelFamily& sample_family() { return instance_of<SampleFamily>(); }

}  // namespace kiln::cuda
