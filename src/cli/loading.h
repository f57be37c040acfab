#pragma once

#include "cli/arguments.h"
#include "program/saving.h"

namespace kiln::cli {

Request request_of(const Arguments& arguments);

/// A compiled model, and the inputs that the flags ask for.
struct Loaded {
  std::unique_ptr<Program> program;
  NamedData inputs;
  double startup_seconds = 0;  ///< To load CUDA's libraries and open the device.
  double compile_seconds = 0;  ///< From opening the file to a program that is ready.
};

/// Without inputs.
Loaded load_program(const Arguments& arguments);
Loaded load(const Arguments& arguments);

}  // namespace kiln::cli
