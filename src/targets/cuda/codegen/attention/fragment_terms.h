#pragma once

#include "kernel/kernel.h"

namespace kiln::cuda {

/// The terms of a score_mod, unrolled for the fragment of a block's scores that one thread holds:
/// two queries, and two of every 8 keys. What scores share is computed once, and loads of
/// neighbouring elements become one vector. kernels/attention/score_fragment.cuh runs it.
struct FragmentTerms {
  /// Positions are compared in 32 bits, which is exact up to this many queries and keys.
  static constexpr int64_t kLongestSequence = 1 << 28;

  struct VectorLoad {
    int input, width;
    /// Instructions. The element's position is a 64-bit base plus a 32-bit offset. There may be no
    /// guard.
    int base, offset, guard;
    bool varies_by_block, varies_by_query;
    bool is_prefetched = true;  ///< If not, it is made where it is used.
  };
  /// Where in which of those a load finds its element.
  struct Place {
    int load, element;
  };

  /// `shape` is that of the terms, and a block has `block_n` keys.
  FragmentTerms(const kernel::Kernel& terms, const Shape& shape, int block_n);

  /// The names of the kernel's variables, by their numbers.
  static std::vector<std::string> variable_names();

  int block_n;
  /// How many it takes to prefetch every load, and to hold it until the terms are computed.
  int wanted_registers = 0;
  /// In place of each load it has a literal, for which `places` has an entry.
  kernel::Kernel kernel;
  std::vector<std::optional<Place>> places;
  std::vector<VectorLoad> loads;  ///< Each comes after those that its address needs.
  /// The terms of each score, in the order of the accumulators.
  std::vector<std::vector<int>> scores;

 private:
  int prefetched_registers() const;
};

}  // namespace kiln::cuda
