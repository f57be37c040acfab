#pragma once

#include "targets/cuda/codegen/attention/fragment_terms.h"
#include "targets/cuda/codegen/parameters.h"

namespace kiln::cuda {

/// The members of a ScoreMod that kernels/attention/score_fragment.cuh calls.
std::string spell_fragment_terms(const FragmentTerms& fragment, Parameters& captures);

}  // namespace kiln::cuda
