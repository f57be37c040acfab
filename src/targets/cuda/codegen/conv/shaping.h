#pragma once

#include "ir/products.h"
#include "targets/cuda/codegen/family.h"

/// What the convolution families share to lay out their operands.
namespace kiln::cuda {

/// How far apart the windows of TMA's im2col mode can start.
constexpr int kLargestTmaStride = 8;

constexpr std::string_view kBeyondTma = "its strides, padding or span exceed TMA's im2col mode";

/// How the windows of a convolution or a pooling lie, on two axes or more.
struct WindowGeometry {
  /// A node of one axis gets another of size 1, at `spare_axis`.
  WindowGeometry(Value node, int spare_axis);

  /// The pixels that one window spans on an axis, and that all of them do.
  int64_t span(int axis) const { return (taps[axis].offset() - 1) * sliding.dilations[axis] + 1; }
  Dim reach(int axis) const {
    return maximum((positions[axis] - 1) * sliding.strides[axis] + span(axis), 0);
  }

  int axes() const { return static_cast<int>(taps.size()); }
  /// Those that a tensor map has. It leaves out a height of 1, and so reaches farther.
  int tma_axes() const { return axes() == 2 && is_idle(0) && pixels[0] == 1 ? 1 : axes(); }
  /// Whether TMA's im2col mode can walk these windows.
  bool suits_tma() const;
  /// Whether an axis would have the same windows with as much padding after the image as before it.
  bool is_padded_evenly(int axis) const;
  /// Whether each window is the one pixel at its own place: on one axis, and on all.
  bool is_idle(int axis) const;
  bool is_pointwise() const;

  op::Sliding sliding;
  Shape taps, positions;
  Shape pixels;  ///< The image's size on each axis.
};

/// A convolution or a pooling, while its operands are being reshaped.
struct WindowedNode : WindowGeometry {
  WindowedNode(Builder& builder, Value original, int spare_axis);

  int64_t channels() const { return operands.weights->dim(-2).offset(); }  ///< Of one group.
  /// Whether it is just a matmul.
  bool is_matmul() const { return groups == 1 && is_pointwise(); }

  /// Copies the image to this length on one axis, from where the first window starts.
  void pad(int axis, const Dim& length);
  /// Does that on each axis on which a window leaves the image.
  void pad_where_needed();
  /// To be called before zeros are added to the weights that real pixels may meet. Such zeros must
  /// be -0; see op::Conv::pads_weights. Integers need none of this.
  void allow_zero_padding();

  /// These make the new node, with the operands as they now are.
  Value add(const Op& op, DType result) const;
  /// The weights are stored filter by filter, as [M, taps..., C], which is K-major.
  Value add_conv(DType result);
  /// The same in float32, with the bias left to the generated kernel that follows. Sums that are
  /// not rounded can wait for it.
  Value add_conv_with_later_bias();

  Builder& b;
  Value node;
  ProductOperands operands;
  int groups = 1;
  bool pads_weights = false;
};

/// The same convolution or pooling with as few axes as it can have, but at least two. An idle first
/// axis joins the batch, and idle neighbours join each other. So a filter of 1 x 3 x 3 becomes
/// 3 x 3, and one of 3 x 1 x 1 becomes 3 x 1. The result has the joined shape.
Value fold_idle_axes(Builder& b, Value node);

/// An image's sizes for a kernel of so many axes. Those that the image lacks come first.
Shape sizes_on_axes(Value image, int axes);
/// Those of a node's result, and then where its first window starts on each of the axes.
Shape positions_and_starts(Value node, int axes);

/// Whether a convolution's weights lie as add_conv() leaves them.
bool has_k_major_filters(Value node);

/// Why no family can run a convolution or a pooling of up to `most_axes` axes, whatever its type.
Refusal why_no_window_kernel(Value node, int most_axes);

}  // namespace kiln::cuda
