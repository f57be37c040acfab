// A convolution as an implicit GEMM without TMA; compare conv/im2col.cuh. Each thread works out
// where its chunks of A lie in the image. K runs over the taps and then their channels with no
// gaps, so a K tile may span several taps, and few channels waste nothing.
//
// It needs this of a Config:
//   N, K, GROUPS, and FILTER, STRIDE and DILATION for D, H and W       As in conv/im2col.cuh.
//   AXES                                                               2 or 3.
#pragma once

#include <gemm/mma_operands.cuh>

namespace mma_gemm {

template <class C>
struct Image {
  // Strides and offsets count chunks. They wrap, as a window may start before the image.
  struct Axis {
    int pixels, stride;
    int windows, first;  // The latter is where the first window starts.
  };
  // Where a window starts in the image, or where a chunk lies in a window.
  struct Place {
    u32 offset;
    int x, y, z;
  };

  const void* start;
  int image_stride;
  Axis x, y, z = {1, 0, 1, 0};

  DEVICE Place place_of(u32 offset, int at_x, int at_y, int at_z) const {
    return {offset + u32(at_x) * x.stride + u32(at_y) * y.stride + u32(at_z) * z.stride, at_x, at_y,
            at_z};
  }

  // The column of the GEMM decides the group.
  DEVICE Place window_of(u32 row, u32 column) const {
    const u32 line = row / x.windows;
    const u32 plane = line / y.windows;
    const u32 image = plane / z.windows;
    return place_of(image * image_stride + column / (C::N / C::GROUPS) * (C::K / C::CHUNK),
                    x.first + int(row - line * x.windows) * C::STRIDE_W,
                    y.first + int(line - plane * y.windows) * C::STRIDE_H,
                    z.first + int(plane - image * z.windows) * C::STRIDE_D);
  }

  DEVICE Source source(const Place& window, u32 k) const {
    const u32 tap = k / C::K;
    const u32 line = tap / C::FILTER_W;
    const u32 plane = C::FILTER_D == 1 ? 0 : line / C::FILTER_H;
    const Place own = place_of(k % C::K / C::CHUNK, tap % C::FILTER_W * C::DILATION_W,
                               (line - plane * C::FILTER_H) * C::DILATION_H, plane * C::DILATION_D);
    const bool is_inside = u32(window.x + own.x) < x.pixels && u32(window.y + own.y) < y.pixels &&
                           (C::AXES < 3 || u32(window.z + own.z) < z.pixels);
    return {static_cast<const Chunk*>(start) + (window.offset + own.offset),
            is_inside && C::is_within_k(k)};
  }

  // One sum, without the zeros that pad the weights. See conv/zero_padding.cuh.
  DEVICE float sum_without_padding(const Matrices<C>& weights, u32 row, u32 column) const {
    constexpr u32 MINUS_ZERO = 0x80000000;
    const Place window = window_of(row, column);
    float sum = 0;
    NO_UNROLL for (u32 k = 0; k < C::WHOLE_K; k += C::CHUNK) {
      const Source from = source(window, k);
      float values[C::CHUNK], factors[C::CHUNK];
      load(values, static_cast<const typename C::Element*>(from.at), 0, from.exists);
      load(factors, weights.start, column * weights.pitch + k, true);
      EACH(e, C::CHUNK) {
        if (bit_cast<u32>(factors[e]) != MINUS_ZERO) sum += values[e] * factors[e];
      }
    }
    return sum;
  }
};

// As a MatrixReader of A. Rows beyond the last repeat it.
template <class C>
struct WindowReader {
  using Tile = OperandTile<C, true>;

  const Image<C>& image;
  typename Image<C>::Place windows[Tile::ITEMS];

  DEVICE WindowReader(const Image<C>& from, int column, int first, int rows) : image(from) {
    EACH(item, Tile::ITEMS) {
      const int row = first + Tile::own_line() + item * Tile::PASS;
      windows[item] = image.window_of(op::min(row, rows - 1), column);
    }
  }

  DEVICE Source source(u32 k_tile, int item) const {
    return image.source(windows[item], k_tile * C::BLOCK_K + Tile::own_chunk() * C::CHUNK);
  }
  DEVICE void advance() {}
};

}  // namespace mma_gemm
