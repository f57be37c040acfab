// The slow path of an implicit GEMM whose weights have been padded with zeros, to fill its tiles.
// Where such a zero meets an infinite or NaN pixel, the tensor cores give NaN although the model
// does not. So that sum is taken again here, without the padding.
//
// Padding within the weights is -0, and the weights' own zeros are all +0. TMA supplies more zeros
// beyond a group's K, which lie opposite the next group's channels.
#pragma once

#include <common/memory.cuh>
#include <conv/im2col.cuh>

// The share of split-K's part number `part` in one sum, without its bias. C is a
// wgmma_gemm::Traits. Were this inlined, its loops would take registers from the main loop.
template <class C>
NOT_INLINED float sum_without_padding(Im2col<C> im2col, int row, int column, int part) {
  using Element = typename C::Element;
  constexpr int V = 16 / sizeof(Element);
  constexpr u32 MINUS_ZERO = 0x80000000;
  const WindowOrigin window = im2col.window_of(row, column);
  const auto& memory = im2col.memory;
  float sum = 0;
  NO_UNROLL for (int k_tile = part * C::K_TILES; k_tile < (part + 1) * C::K_TILES; ++k_tile) {
    const int tap = k_tile % C::TAPS;
    const int first = k_tile / C::TAPS * C::BLOCK_K;
    const TapOffset offset = Im2col<C>::offset_of(tap);
    const u32 x = window.x + offset.x;
    const u32 y = window.y + offset.y;
    const u32 z = window.z + offset.z;
    const bool is_inside = x < memory.x.size && (C::AXES < 2 || y < memory.y.size) &&
                           (C::AXES < 3 || z < memory.z.size) && im2col.first_channel == 0;
    const i64 pixel = window.image * memory.image_stride + (C::AXES < 3 ? 0 : z * memory.z.stride) +
                      y * memory.y.stride + x * memory.x.stride + window.channel;
    const i64 filter = (i64(column) * C::TAPS + tap) * C::K;
    NO_UNROLL for (int k = first; k < op::min(first + C::BLOCK_K, C::K); k += V) {
      float values[V], weights[V];
      load(values, static_cast<const Element*>(memory.image), pixel + k, is_inside);
      load(weights, static_cast<const Element*>(memory.weights), filter + k, true);
      EACH(e, V) {
        if (bit_cast<u32>(weights[e]) != MINUS_ZERO) sum += values[e] * weights[e];
      }
    }
  }
  return sum;
}
