#pragma once

#include "targets/cpu/tile.h"

namespace kiln::cpu {

inline int64_t integer_in(const Grid& grid, int64_t row = 0, int64_t lane = 0) {
  return grid.row<int64_t>(row)[lane * grid.by_lane];
}

/// An Access, in the current tile.
struct Place {
  char* data;
  Grid start, indices;
  int64_t origin, pitch, step, size;

  char* at(int64_t row, int64_t lane) const {
    const int64_t given = integer_in(start, row) + integer_in(indices, row, lane);
    return data + (origin + given + row * pitch + lane * step) * size;
  }

  /// Copies a whole tile of float32 that cannot be read in place.
  void gather(const Grid& to, Extent extent) const;
  /// The same for some lanes of one row, each of which has an index of its own.
  void gather_run(int64_t row, Range lanes, float* to) const;
};

}  // namespace kiln::cpu
