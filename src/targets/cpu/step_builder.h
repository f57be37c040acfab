#pragma once

#include "plan/builder.h"
#include "targets/cpu/gemm.h"
#include "targets/cpu/tile_compiler.h"

namespace kiln::cpu {

/// Matrices [count, depth, columns] that are the right factors of products.
struct Factors {
  Layout layout;
  Dim count, depth, columns;
};

/// Where such matrices are in a run.
struct PlannedFactors {
  plan::Address address;
  DType dtype;
  Shape strides;
  bool is_packed;

  Stack bind(const Frame& frame) const;
};

/// A buffer that is made at load, of a weight's matrices as panels.
struct Packing {
  int weight_buffer;
  int64_t offset;
  DType dtype;
  Extents shape, strides;
  bool operator==(const Packing&) const = default;
};

/// What becomes of the sums of a matmul, a convolution or a pooling.
struct Epilogue {
  plan::Address result;
  Dim width;
  std::optional<plan::Address> bias, addend, scale;
  float low = -HUGE_VALF, high = HUGE_VALF;
  std::shared_ptr<const TileProgram> tail;  ///< Any other pointwise work.
  std::optional<Requantising> requantising;

  Destination bind(const Frame& frame) const;
};

/// Builds a plan whose steps are tasks.
class StepBuilder : public plan::Builder {
 public:
  /// The inputs from `first_weight` on are weights.
  StepBuilder(const Graph& graph, const std::vector<bool>& is_stored, bool reuses_buffers,
              int first_weight)
      : Builder(graph, is_stored, reuses_buffers), first_weight_(first_weight) {}

  /// Each with its buffer.
  std::vector<std::pair<Packing, int>> packings;

  /// The kernel finds `unstored`, if given, in the buffer of its first store.
  Wiring wire(const kernel::Kernel& kernel, bool stores = true, Value unstored = nullptr);
  /// Packed, if they are weights.
  PlannedFactors read_factors(const Factors& factors);

 private:
  int first_weight_;
};

// Each kind of group has a file of its own.

Task lower_generated(StepBuilder& b, const kernel::Kernel& kernel);

/// Whether `kernel` reads each element of `sums` just once, in order, so that it can be their tail.
bool can_follow(const kernel::Kernel& kernel, Value sums);
/// Whether `offset` counts the visits of a pointwise kernel.
bool is_in_order(const kernel::Kernel& kernel, const Dim& offset);
/// With no scale or bias yet. Nothing, unless the tail has that form.
std::optional<Epilogue> as_requantising(StepBuilder& b, Value sums, const kernel::Kernel& tail);
/// `tail` may be null.
Epilogue lower_epilogue(StepBuilder& b, const Group& group, const kernel::Kernel* tail);

Task lower_matmul(StepBuilder& b, const Group& group, const Epilogue& epilogue);

constexpr int kMostImageAxes = 3;
/// Whether it is a pooling, or a convolution with one filter for each channel.
bool is_depthwise(Value node);
Task lower_windows(StepBuilder& b, const Group& group, const Epilogue& epilogue);

/// `bias` stores one value, or none where there is no bias.
Task lower_attention(StepBuilder& b, const Group& group, const kernel::Kernel& bias,
                     bool skips_hidden_keys);

Task lower_opaque(StepBuilder& b, const Group& group);
Task lower_recurrent(StepBuilder& b, const Group& group);

}  // namespace kiln::cpu
