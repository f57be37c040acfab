#pragma once

#include "targets/cuda/codegen/step_builder.h"

/// Kernels that are generated whole from the kernel IR: pointwise work, and reductions.
namespace kiln::cuda {

/// One for each schedule. Several kernels share one launch. All are pointwise, or all hold their
/// rows in warps.
Variants generated_variants(StepBuilder& b, const std::vector<const kernel::Kernel*>& kernels);

/// The same for a kernel that is only a part of its step.
Variants variants_of(StepBuilder& b, const Connected& part);

/// Horizontal fusion: one launch for such kernels, each of which gets a range of its blocks.
Call launch_together(StepBuilder& b, const std::vector<Connected>& parts);

/// Whether a kernel that reduces can keep a row in registers, at any size.
bool holds_its_rows(const kernel::Kernel& kernel, const Gpu& gpu);
/// The same where no row takes more than a warp. Its CTAs then have a pointwise kernel's threads.
bool holds_its_rows_in_warps(const kernel::Kernel& kernel, const Gpu& gpu);
/// The code with which a CTA of another kernel does the row `row` of such a kernel.
std::string code_for_row(const kernel::Kernel& kernel, int threads, const Gpu& gpu,
                         Parameters& parameters);

/// Whether a kernel is pointwise, and makes its result in order, in runs of `length` elements.
bool is_made_in_runs(const kernel::Kernel& kernel, int64_t length);
/// The code with which a CTA of another kernel makes the run `row` of such a kernel.
std::string code_for_run(const kernel::Kernel& kernel, int64_t length, int threads,
                         Parameters& parameters);

}  // namespace kiln::cuda
