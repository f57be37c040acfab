// What TMA's im2col mode gathers of an image.
#pragma once

#include <arch/tma.cuh>
#include <conv/im2col.cuh>

// Kernels are not optimised here, so each factor is read once, and the emulator multiplies them.
template <class C>
constexpr int GEMM_K = Im2col<C>::TAPS * C::K;
template <class C>
using Factors = float[GEMM_K<C>];

// The windows after the first follow from the map alone, as they do for TMA.
template <class C, class Element = typename C::Element>
void read_window(Factors<C>& to, const TensorMap& a, WindowOrigin first, int later) {
  i64 start[3] = {first.x, first.y, first.z};
  i64 carry = later;
  EACH(axis, C::AXES) {
    const auto& starts = a.starts[axis];
    const i64 position = (start[axis] - starts.first) / starts.stride + carry;
    start[axis] = starts.first + position % starts.count * starts.stride;
    carry = position / starts.count;
  }
  EACH(tap, Im2col<C>::TAPS) {
    const TapOffset offset = Im2col<C>::offset_of(tap);
    const u16 offsets[3] = {offset.x, offset.y, offset.z};
    bool is_inside = first.channel < a.extents[0];
    u64 pixel = (first.image + carry) * a.strides[C::AXES];
    EACH(axis, C::AXES) {
      if (offsets[axis] >> 16 / C::AXES != 0) __builtin_trap();
      const u64 at = start[axis] + offsets[axis];
      is_inside &= at < a.extents[1 + axis];
      pixel += at * a.strides[axis];
    }
    EACH(k, C::K) {
      to[tap * C::K + k] =
          is_inside ? float(reinterpret_cast<const Element*>(a.base + pixel)[first.channel + k])
                    : 0;
    }
  }
}

// One element of a batch of matrices, or of the taps of a filter.
template <class T, bool IS_K_MAJOR>
float element_in(const TensorMap& map, i64 matrix, i64 m_or_n, i64 k) {
  const i64 row = IS_K_MAJOR ? m_or_n : k;
  const i64 column = IS_K_MAJOR ? k : m_or_n;
  if (column >= map.extents[0] || row >= map.extents[1] || matrix >= map.extents[2])
    __builtin_trap();
  return reinterpret_cast<const T*>(map.base + matrix * map.strides[1] +
                                    row * map.strides[0])[column];
}
