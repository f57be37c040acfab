#pragma once

#include "targets/cuda/codegen/gpu.h"
#include "targets/cuda/codegen/traversal.h"
#include "targets/cuda/plan/launch_plan.h"

namespace kiln::cuda {

/// How the threads of a generated kernel share its work.
struct Schedule {
  enum Kind : uint8_t {
    Pointwise,  ///< A block takes one chunk.
    Resident,   ///< A group of threads holds its whole row in registers.
    Streamed,   ///< A group reads its row again for each round of reductions.
    Split,      ///< Groups share a row, with a launch for each round.
  };

  Kind kind;
  Traversal order;
  int items;       ///< The vectors in a thread's tile.
  int group_size;  ///< The threads that share a row, or a part of one.
  int threads;
  /// The groups whose threads take turns in a warp, so that neighbouring rows are read together.
  int interleaved = 1;
  /// Where vectors span rows, these are the vectors of rows, and the columns.
  Dim rows, vectors;
  Dim parts = 1;  ///< The groups that share a row.
  Guards guards;
  bool has_32_bit_indices = false;
  bool loads_early = false;  ///< Whether a block with one row reads weights before it waits.

  Dim chunks() const { return ceil_div(vectors, group_size * items); }
  Dim blocks_per_part() const { return ceil_div(rows, threads / group_size); }
  std::string name() const;
  /// For a kernel with so many rounds of reductions, which reads and writes so many bytes.
  Dim nanoseconds(int rounds, const Dim& bytes, const Gpu& gpu) const;
};

/// A short menu, with the preferred among equals first. The last can run at every size.
std::vector<Schedule> schedules_for(const kernel::Kernel& kernel, const Gpu& gpu);

}  // namespace kiln::cuda
