#pragma once

#include "kernel/kernel.h"
#include "targets/cuda/codegen/device_info.h"

namespace kiln::cuda {

/// How the threads of a generated kernel share its work.
struct Schedule {
  enum Kind : uint8_t {
    Pointwise,  ///< A block takes one chunk.
    Resident,   ///< A team holds its whole row in registers.
    Streamed,   ///< A team reads its row again for each round of reductions.
    Split,      ///< Teams share a row, with a launch for each round.
  };

  Kind kind;
  int width;  ///< Elements to a vector.
  int items;  ///< Vectors to a thread's tile.
  int lanes;  ///< Threads to a team.
  int threads;
  Dim rows, vectors;  ///< `vectors` to a row.
  Dim parts = 1;      ///< Teams to a row.
  Dim cost;
  bool loads_early = false;  ///< Whether a block with one row reads weights before it waits.

  Dim chunks() const { return ceil_div(vectors, lanes * items); }
  Dim blocks_per_part() const { return ceil_div(rows, threads / lanes); }
};

/// A short menu, in which some schedule is valid at every size.
std::vector<Schedule> schedules_for(const kernel::Kernel& kernel, const DeviceInfo& device);

}  // namespace kiln::cuda
