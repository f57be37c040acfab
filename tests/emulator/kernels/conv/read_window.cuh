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
template <class C, class Element>
void read_tap(float* to, const TensorMap& a, WindowOrigin first, int later, TapOffset offset) {
  const i64 firsts[3] = {first.x, first.y, first.z};
  const u16 offsets[3] = {offset.x, offset.y, offset.z};
  bool is_inside = first.channel < a.extents[0];
  i64 carry = later;
  u64 pixel = 0;
  EACH(axis, C::AXES) {
    if (offsets[axis] >> 16 / C::AXES != 0) __builtin_trap();
    const auto& starts = a.starts[axis];
    const i64 position = (firsts[axis] - starts.first) / starts.stride + carry;
    const u64 at = starts.first + position % starts.count * starts.stride + offsets[axis];
    carry = position / starts.count;
    is_inside &= at < a.extents[1 + axis];
    pixel += at * a.strides[axis];
  }
  is_inside &= first.image + carry < a.extents[1 + C::AXES];
  pixel += (first.image + carry) * a.strides[C::AXES];
  EACH(k, C::K) {
    to[k] =
        is_inside ? float(reinterpret_cast<const Element*>(a.base + pixel)[first.channel + k]) : 0;
  }
}

// Taps that share a tile of A read later rows of the first one's.
template <class C, class Element = typename C::Element>
void read_window(Factors<C>& to, const TensorMap& a, WindowOrigin first, int later) {
  EACH(tap, Im2col<C>::TAPS) {
    const int shift = tap % (C::HALO / C::DILATION_W + 1);
    read_tap<C, Element>(to + tap * C::K, a, first, later + shift * C::DILATION_W,
                         Im2col<C>::offset_of(tap - shift));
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
