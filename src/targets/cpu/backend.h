#pragma once

#include "passes/pipeline.h"
#include "targets/backend.h"
#include "targets/cpu/arithmetic.h"

namespace kiln::cpu {

/// With zero `threads`, there is one for each usable core.
std::unique_ptr<Backend> make_backend(const PassSet& passes, int threads, const Budget& budget,
                                      Arithmetic arithmetic = {});

/// Such as "8 usable cores, avx2".
std::string describe_processor();

}  // namespace kiln::cpu
