#pragma once

#include "program/program.h"
#include "cli/arguments.h"

namespace kiln::cli {

/// All but the target.
CompileOptions compile_options(const Arguments& arguments);

/// Chooses the target, and says which and why.
Target announce_target(const Arguments& arguments);

/// A compiled model, and the inputs that the flags ask for.
struct Loaded {
  std::unique_ptr<Program> program;
  NamedTensors inputs;
  double startup_seconds = 0;  ///< To load CUDA's libraries and open the device.
  double compile_seconds = 0;  ///< From opening the file to a program that is ready.
};

Loaded load(const Arguments& arguments);

}  // namespace kiln::cli
