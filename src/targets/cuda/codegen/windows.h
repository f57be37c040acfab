#pragma once

#include "targets/cuda/codegen/lower.h"

/// Which kernel a convolution or a pooling gets, and the forms that those kernels take.
namespace kiln::cuda {

/// Leaves a Conv or a Pool of two axes where there is a kernel for it, and otherwise decomposes it.
/// Any other node stays as it is.
///
/// A Conv that `is_transformed` is for the tensor cores, and its weights lie as [M, taps, C]. Any
/// other is depthwise.
Value legalise_windows(Builder& b, Value node, const DeviceInfo& device,
                       const LoweringOptions& options);

/// Whether a node that has been left so is for channelwise.cuh.
bool is_channelwise(Value node);

/// The taps of a Conv or a Pool on each axis, and how its windows lie.
Shape taps_of(Value node);
const op::Sliding& sliding_of(Value node);

/// The constants TAPS, STRIDE and DILATION for Y and X. Without taps, each is 1.
std::string spell_sliding(const Shape& taps, const op::Sliding& sliding);

}  // namespace kiln::cuda
