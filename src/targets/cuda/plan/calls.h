#pragma once

#include <array>
#include <variant>

#include "plan/plan.h"

/// What a stream is given, as plain data that is valid at every input size.
namespace kiln::cuda {

using plan::Address;

/// A strided array that TMA moves in boxes. The innermost axis comes first.
struct TensorMap {
  Address address;
  DType dtype = DType::F16;
  Shape extents;  ///< There are four, except in im2col mode.
  Shape strides;  ///< In bytes, of all axes but the first.
  std::array<int, 2> box{};
  bool rounds_to_tf32 = false;

  /// Where the windows of a convolution start, on one axis of an image.
  struct Starts {
    Dim first, count;
    int stride = 1;

    /// The last start, as TMA wants it: counted from the last of `extent` pixels.
    Dim last(const Dim& extent) const { return first + (count - 1) * stride - (extent - 1); }
  };
  /// For im2col mode, on the one to three axes between the channels and the images. The rows of a
  /// box are then pixels of successive windows.
  std::vector<Starts> windows;
  bool is_swizzled = true;  ///< As wgmma wants it. A box's rows then have 128 bytes.
};

/// The records in which a kernel reports bad indices, from this one of the plan's.
struct FaultRecords {
  int first = 0;
};

/// The word that a kernel sets when it meets a float16 overflow.
struct OverflowFlag {};

/// The number of a launch among those of its call, from zero.
struct Round {};

using Argument = std::variant<Address, Dim, TensorMap, FaultRecords, OverflowFlag, Round>;

struct KernelCall {
  int module = 0;
  std::string entry;
  Dim blocks;
  int threads = 0;
  int shared_bytes = 0;
  std::vector<Argument> arguments;
  Dim rounds = 1;  ///< Launches, one after another. There are none where there are no blocks.
};

struct GemmOperand {
  Address address;
  bool is_column_major = false;
  Dim leading_stride, batch_stride;  ///< In elements.
};

/// result[batch, M, N] = A B + bias, where the result is dense. As a call, cuBLASLt makes it.
struct GemmCall {
  DType operand_type = DType::F32, result_type = DType::F32;
  bool allows_tf32 = false;
  Dim batch, m, n, k;
  GemmOperand a, b;
  std::optional<Address> bias;
  Address result;
};

/// For cuDNN: a convolution of dense arrays with their channels last, which has as much padding
/// after an image as before it. Weights are [M, taps..., C / groups].
struct ConvolutionCall {
  struct Array {
    Address address;
    Shape shape;
  };

  DType dtype = DType::F32;
  bool allows_tf32 = false;
  op::Sliding sliding;
  Array image, weights, result;
  bool adds = false;  ///< To what the result holds, before it rounds.
};

struct CopyCall {
  int source = 0, target = 0;
};

struct ClearCall {
  int target = 0;
};

using Call = std::variant<KernelCall, GemmCall, ConvolutionCall, CopyCall, ClearCall>;

/// Those that it reads or writes.
std::vector<int> buffers_of(const Call& call);

/// How many launches it takes at these sizes.
int64_t launches_of(const Call& call, SizeValues sizes);

/// The source text of the kernels of any number of plans.
using Modules = std::vector<std::string>;

}  // namespace kiln::cuda
