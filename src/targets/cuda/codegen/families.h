#pragma once

#include "targets/cuda/codegen/family.h"

/// Puts questions to the kernel families, on behalf of the passes, of fusion and of planning.
namespace kiln::cuda {

using Families = std::vector<const KernelFamily*>;

/// Those that can run a node, once its operands are laid out for them.
Families families_for(Value node, const Gpu& gpu);
/// Those that can run an anchor with its operands as they lie.
Families families_for(const Anchor& anchor, const Gpu& gpu);

/// The node as the first family that can run it at every size has laid it out. Null if none can.
Value lay_out(Builder& b, Value node, const Gpu& gpu);
/// Why none can: the answer of the last family that serves the node, which is the most general.
std::string why_no_family(Value node, const Gpu& gpu);
/// Why none of `able` is a family of our own that runs the node at every size, if none is.
Refusal why_no_fast_family(Value node, const Families& able, const Gpu& gpu);

/// The family whose kernel can run both, or null.
const KernelFamily* family_for_pair(const FusedOp& producer, const FusedOp& consumer,
                                    const Gpu& gpu);

/// Fuses whatever any family takes.
class GpuFusionRules final : public kernel::FusionRules {
 public:
  explicit GpuFusionRules(const Gpu& gpu);

  bool can_read(Value anchor, int operand, const StridedView& view) const override;
  bool takes_residual(Value node) const override;
  bool takes_epilogue(const Anchor& anchor, const FusedEpilogue& epilogue,
                      bool is_only_reader) const override;
  bool takes_prologue(const Anchor& anchor, const kernel::Kernel& prologue) const override;
  bool is_light_reduction(const kernel::Kernel& kernel) const override;
  bool can_pair(const FusedOp& producer, const FusedOp& consumer) const override;

 private:
  bool fuses(Pass pass) const { return fuses_kernels && gpu_.has(pass); }

  const Gpu& gpu_;
};

}  // namespace kiln::cuda
