#pragma once

#include "targets/cuda/codegen/family.h"

namespace kiln::cuda {

/// What the two families share that sum each channel's windows directly, without the tensor cores.
/// They run depthwise convolutions and poolings.
class DirectFamily : public KernelFamily {
 public:
  bool serves(Value node) const override;
  Refusal why_not(Value node, const Gpu& gpu) const override;
  bool is_laid_out(Value node) const override;
  bool can_read(Value node, int operand, const StridedView& view) const override;
  bool takes_residual(Value node) const override { return node->conv() != nullptr; }
  bool takes_epilogue(const Anchor&, const FusedEpilogue& epilogue, bool,
                      const Gpu&) const override {
    return epilogue.map && epilogue.map->reads_only_its_own();
  }

 protected:
  static constexpr int kThreads = 128;
  /// The most windows that a thread of kernels/conv/depthwise.cuh has.
  static constexpr int kWindowsPerStrip = 4;

  /// Whether the node is for that kernel, and not for kernels/conv/large_depthwise.cuh.
  static bool has_small_windows(Value node);

  /// A node of one axis gets another of size 1, at `spare_axis`.
  static Value lay_out_with(Builder& b, Value node, int spare_axis);

  /// The vectors of `width` in a narrow slice of the channels: about a cache line, in whole
  /// sectors.
  static int64_t lanes_per_slice(Value node, int width);

  /// Sets all of a Config that does not depend on how threads share the work.
  static void configure(KernelConfig& config, const Anchor& anchor);
  /// The members of the Problem of a kernel with so many axes.
  static std::string connect_problem(StepBuilder& b, const Anchor& anchor, int axes,
                                     Parameters& parameters);
};

}  // namespace kiln::cuda
