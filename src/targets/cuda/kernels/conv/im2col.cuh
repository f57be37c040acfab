// A convolution as an implicit GEMM (Chetlur et al., 2014, arXiv:1410.0759). A row of A is one
// window of the image, and K runs over the filter's taps and their channels. That matrix is never
// stored: TMA's im2col mode gathers each tile of it, with zeros for the padding.
//
// TMA gathers rows more slowly than a narrow tile multiplies them. But with a stride of 1, the rows
// of a line's next tap are those of this tap, a dilation further on. So neighbouring taps can share
// one tile of A, if that has a halo of further rows. Each line must then have as many further
// windows, which are multiplied like the rest and give no result.
//
// It needs this of a Config:
//   N, K                       The filters, and the channels of one group.
//   GROUPS
//   HALO                       Those further windows, or 0.
//   AXES                       Those of the tensor map: W, or H and W, or D, H and W.
//   FILTER_D, STRIDE_D, DILATION_D, and the same for H and W. An absent axis has 1 for each.
#pragma once

#include <arch/tma.cuh>
#include <common/scalar.cuh>

template <class C>
struct Im2col {
  static constexpr int TAPS = C::FILTER_D * C::FILTER_H * C::FILTER_W;

  int depth, height, width;  // Of the result.
  int front, top, left;      // Where the first window starts.
  int first_channel;  // For an empty image, one beyond the last, so that TMA gives zeros. Else 0.

  // For conv/zero_padding.cuh, which reads the operands without TMA. Strides count elements.
  struct Memory {
    const void *image, *weights;
    i64 image_stride;
    struct Axis {
      i64 size, stride;
    } x, y = {1, 0}, z = {1, 0};
  };
  Memory memory = {};

  // The column of the GEMM decides the group.
  DEVICE WindowOrigin window_of(int row, int column) const {
    const u32 line = u32(row) / (width + C::HALO);
    const u32 plane = line / height;
    const u32 image = plane / depth;
    return {first_channel + column / (C::N / C::GROUPS) * C::K,
            left + int(row - line * (width + C::HALO)) * C::STRIDE_W,
            top + int(line - plane * height) * C::STRIDE_H,
            front + int(plane - image * depth) * C::STRIDE_D, int(image)};
  }

  DEVICE static TapOffset offset_of(u32 tap) {
    const u32 line = tap / C::FILTER_W;
    const u32 plane = C::FILTER_D == 1 ? 0 : line / C::FILTER_H;
    return {u16(tap % C::FILTER_W * C::DILATION_W),
            u16((line - plane * C::FILTER_H) * C::DILATION_H), u16(plane * C::DILATION_D)};
  }
};
