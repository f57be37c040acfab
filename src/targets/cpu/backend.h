#pragma once

#include "passes/pipeline.h"
#include "targets/backend.h"

namespace kiln::cpu {

/// With zero `threads`, there is one for each usable core.
/// `allows_bf16` lets attention round the operands of its GEMMs to that type.
std::unique_ptr<Backend> make_backend(const PassSet& passes, int threads, const Budget& budget,
                                      bool allows_bf16 = false);

/// Such as "8 usable cores, avx2".
std::string describe_processor();

}  // namespace kiln::cpu
