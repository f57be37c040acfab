#pragma once

#include "cli/arguments.h"
#include "generate/generator.h"

namespace kiln::cli {

/// Compiles the decoder as the flags say, and quantises it first if they ask for that.
std::shared_ptr<kiln::generate::Generator> load_generator(const Arguments& arguments,
                                                          const kiln::generate::Exported& files);

}  // namespace kiln::cli
