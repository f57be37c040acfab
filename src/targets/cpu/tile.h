#pragma once

#include "targets/cpu/frame.h"
#include "targets/cpu/vectors/kernels.h"

/// A kernel runs a tile at a time: one of its variables goes down the rows, another along the
/// lanes, and the rest are fixed. Each instruction does a whole tile, which stays in the cache.
namespace kiln::cpu {

constexpr int64_t kTileElements = 2048, kMostTileRows = 256;

/// A value in a tile. It takes room, and time, only along the axes on which it varies.
struct Register {
  int number = 0;
  DType dtype = DType::F32;
  bool by_row = false, by_lane = false;
  int64_t offset = 0;  ///< Of its bytes in the thread's memory.
};

class Tile;
using Operations = std::vector<std::function<void(Tile&)>>;

struct TileProgram {
  /// A pass over the columns, for a reduction.
  struct Phase {
    struct Total {
      Register value;
      /// Folds into it the same register's total over other columns.
      std::function<void(Tile&, const Grid&)> merge;
    };

    Operations start, each, finish;
    std::vector<Total> totals;
  };

  Operations setup;  ///< What is the same in every tile.
  std::vector<Phase> phases;
  Operations stores, row_stores;
  int variables = 0, registers = 0;
  int64_t bytes = 0;
};

/// A thread's place in a program. It has only one at a time.
class Tile {
 public:
  Tile(const TileProgram& program, const TaskFrame& frame);

  void run(const Operations& operations) {
    for (const auto& operation : operations) operation(*this);
  }

  Extent extent_of(const Register& x) const {
    return {x.by_row ? extent.rows : 1, x.by_lane ? extent.lanes : 1};
  }
  /// Where a value is, which may be an input's own memory.
  Grid& operator[](const Register& x) { return grids_[x.number]; }
  /// Its own room, to be filled.
  const Grid& fresh(const Register& x) {
    return grids_[x.number] = {memory_ + x.offset, x.by_row ? extent_of(x).lanes : 0, x.by_lane};
  }

  const TaskFrame& frame;
  int64_t* at;  ///< Each variable's value in the first element.
  Extent extent = {1, 1};

 private:
  Grid* grids_;
  char* memory_;
};

}  // namespace kiln::cpu
