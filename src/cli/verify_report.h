#pragma once

#include "tools/bisect.h"
#include "tools/reduction.h"

namespace kiln::cli {

/// All that `verify` has found.
struct VerifyReport {
  struct Reproducer {
    std::string folder, command;
    int nodes;
  };

  Verdicts outputs;
  std::optional<Trials> nodes, prefixes;
  std::optional<Bisection> bisection;
  std::optional<Reproducer> reproducer;

  bool passed() const;
  std::string as_text() const;
  std::string as_json() const;
};

}  // namespace kiln::cli
