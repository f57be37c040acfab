#pragma once

#include <map>

#include "plan/plan.h"

namespace kiln::plan {

/// Every buffer starts at a multiple of this.
constexpr int64_t kAlignment = 256;

/// A plan at one set of sizes.
struct Binding {
  Extents sizes;
  std::vector<const Variant*> variants;  ///< For each step; null where there is nothing to do.
  Extents bytes;                         ///< For each buffer.
  Extents offsets;  ///< For each buffer; those of temporaries are in the arena.
  int64_t arena_bytes = 0;
  /// For each step, those that it must wait for. Empty where each waits for the one before.
  std::vector<std::vector<int>> waits;
};

/// For some steps, the number of the variant to take whatever it costs.
using Choices = std::map<int, int>;

Binding bind(const Plan& plan, SizeValues sizes, const Choices& choices = {});

}  // namespace kiln::plan
