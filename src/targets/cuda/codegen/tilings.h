#pragma once

#include "plan/plan.h"
#include "targets/cuda/codegen/device_info.h"

/// The ways in which our matmul can cut a product, and how long each takes.
namespace kiln::cuda {

/// The terms are those of matmul_tiles.cuh.
struct Tiling {
  int rows, columns, sharers, splits;
  /// Whether it leaves half a processor, in which the next kernel can start.
  bool is_compact;
  /// In nanoseconds: for 128 bytes of the depth, and for the kernel to start and to end.
  int step_time, launch_time;
  int finishers = 3;  ///< With seven, two tiles' sums can wait for them.

  std::string name() const;
  int cluster() const { return sharers * splits; }
  int threads() const { return 2 * rows + 32 * (1 + finishers); }
  bool has_more_finishers() const { return finishers > 3; }
  int stagings() const { return has_more_finishers() ? 2 : 1; }
};

std::span<const Tiling> all_tilings();

/// A matmul of fixed columns and depth, with the needs of its epilogue.
struct Product {
  plan::MatMulCall call;
  int parts = 1;
  int64_t block = 1;
  bool can_split = true;
  int64_t taps = 1, groups = 1;  ///< Of a convolution, whose depth is that of one tap of one group.

  int effort = 1;  ///< As Epilogue::effort().
  bool has_prologue = false;
  /// In a pair, the filters of the convolution. The columns are then the matmul's.
  int middle = 0;

  /// How a block of this tiling spends its shared memory.
  struct Room {
    bool b_stays;
    int stages, bytes;
  };
  Room room(const Tiling& tiling) const;
  bool can_use(const Tiling& tiling) const;
  /// The columns of b that one copy moves.
  int box_of_b(const Tiling& tiling) const;
  /// Each is the work of one cluster.
  Dim tiles(const Tiling& tiling) const;
  Dim blocks(const Tiling& tiling, const DeviceInfo& device) const;

  /// Estimates for an H100, in nanoseconds.
  Dim time(const Tiling& tiling, const DeviceInfo& device) const;
  Dim library_time(bool has_tail) const;

  /// The few that are enough to be near the best at any number of rows. Each costs a compilation.
  std::vector<Tiling> shortlist(const DeviceInfo& device) const;
};

}  // namespace kiln::cuda
