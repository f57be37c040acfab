#pragma once

#include "targets/cuda/codegen/attention/fragment_terms.h"
#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

/// Whether a kernel must compute the terms for each score, and not once for each key.
bool varies_by_query(const kernel::Kernel& terms, const Dim& queries);

/// The generated side of kernels/attention/score_mod.cuh.
struct ScoreModCode {
  /// `terms` stores one value for each term of `mod`. A kernel that includes score_fragment.cuh
  /// also needs them unrolled, if they vary by query.
  ScoreModCode(StepBuilder& b, const ScoreMod& mod, const kernel::Kernel& terms, const Dim& queries,
               const std::optional<FragmentTerms>& fragment = {});

  Parameters captures;     ///< Its members, which a kernel's parameters must begin with.
  std::string definition;  ///< A member of the Config.
  std::string instance;
};

}  // namespace kiln::cuda
