// The host's stand-in for arch/tma.cuh.
#pragma once

#include <tensor_map.h>

#include <arch/mbarrier.cuh>
#include <common/memory.cuh>

using TensorMap = EmulatedTensorMap;

struct WindowOrigin {
  int channel, x, y, z, image;
};

struct TapOffset {
  u16 x, y, z;
};

template <int ROWS, int WORDS>
void tma_load_evict_first(u32 (&to)[ROWS][WORDS], u32& /*full*/, const TensorMap& map, u32 word,
                          u32 row) {
  if (u64(to) % 128 != 0 || word % 4 != 0) __builtin_trap();
  for (u32 r = 0; r < ROWS; ++r) {
    const auto* from = reinterpret_cast<const u32*>(map.base + (row + r) * map.strides[0]);
    for (u32 w = 0; w < WORDS; ++w)
      to[r][w] = load(from, word + w, word + w < map.extents[0] && row + r < map.extents[1]);
  }
}

inline void bulk_prefetch_l2(const void* start, u32 bytes) {
  prefetch_l2(static_cast<const char*>(start) + bytes - 1);
}
