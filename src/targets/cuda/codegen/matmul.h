#pragma once

#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/tilings.h"

namespace kiln::cuda {

/// As in FusionOptions.
bool matmul_can_read(Value node, int operand, const Layout& layout);

/// Whether our kernel for 16 bits and TF32 takes a node of this kind, type and size.
bool suits_wgmma(Value node, const DeviceInfo& device, const LoweringOptions& options);

/// Whether it can read the operands as they lie, too.
bool fits_wgmma(const Group& group, const DeviceInfo& device, const LoweringOptions& options);

struct MatMulStep {
  const kernel::Bundle& bundle;
  Value next_weights = nullptr;  ///< Of the matmul after this one.
};

void lower_matmul(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options);

/// One variant for each of `tilings`.
void add_wgmma_variants(StepBuilder& b, const MatMulStep& step, const Product& product,
                        const std::vector<Tiling>& tilings, const Epilogue& epilogue);

}  // namespace kiln::cuda
