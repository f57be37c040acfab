#pragma once

#include "plan/builder.h"
#include "targets/cpu/arithmetic.h"
#include "targets/cpu/gemm.h"
#include "targets/cpu/tile_compiler.h"

namespace kiln::cpu {

/// Matrices [count, depth, columns] that are the right factors of products.
struct Factors {
  StridedView layout;
  Dim count, depth, columns;
};

/// Where such matrices are in a run.
struct PlannedFactors {
  plan::Address address;
  DType dtype;
  Shape strides;
  bool is_packed;

  Stack bind(const TaskFrame& frame) const;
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
struct PlannedEpilogue {
  plan::Address result;
  Dim width;
  std::optional<plan::Address> bias, addend, scale;
  float low = -HUGE_VALF, high = HUGE_VALF;
  std::shared_ptr<const TileProgram> pointwise;  ///< Any other pointwise work.
  std::optional<Requantising> requantising;

  Destination bind(const TaskFrame& frame) const;
};

/// Builds a plan whose steps are tasks.
class TaskBuilder : public plan::PlanBuilder {
 public:
  /// The inputs from `first_weight` on are weights.
  TaskBuilder(const Graph& graph, const std::vector<bool>& is_stored, bool reuses_buffers,
              int first_weight, Arithmetic wanted)
      : PlanBuilder(graph, is_stored, reuses_buffers),
        arithmetic(wanted),
        first_weight_(first_weight) {}

  const Arithmetic arithmetic;
  /// Each with its buffer.
  std::vector<std::pair<Packing, int>> packings;

  const Graph& graph() const { return graph_; }
  /// The kernel finds `unstored`, if given, in the buffer of its first store.
  Wiring wire(const kernel::Kernel& kernel, bool stores = true, Value unstored = nullptr);
  /// Packed, if they are weights.
  PlannedFactors read_factors(const Factors& factors);

 private:
  int first_weight_;
};

// Each kind of anchor has a file of its own.

Task lower_generated(TaskBuilder& b, const kernel::Kernel& kernel);

/// Whether `kernel` reads each element of `sums` just once, in order, so that it can be their
/// epilogue.
bool can_follow(const kernel::Kernel& kernel, Value sums);
/// Whether `offset` counts the visits of a pointwise kernel.
bool is_in_order(const kernel::Kernel& kernel, const Dim& offset);
/// With no scale or bias yet. Nothing, unless the kernel has that form.
std::optional<PlannedEpilogue> as_requantising(TaskBuilder& b, Value sums,
                                               const kernel::Kernel& pointwise);
/// `pointwise` may be null.
PlannedEpilogue lower_epilogue(TaskBuilder& b, const Anchor& anchor,
                               const kernel::Kernel* pointwise);

Task lower_matmul(TaskBuilder& b, const Anchor& anchor, const PlannedEpilogue& epilogue);
/// Whether it is a matmul in float64 by one matrix. Its operands must be dense.
bool is_double_gemm(Value node);
Task lower_double_gemm(TaskBuilder& b, const Anchor& anchor);

constexpr int kMostImageAxes = 3;
/// Whether it is a pooling, or a convolution that is faster without a GEMM. Its operands must then
/// be float32.
bool is_direct(Value node);
Task lower_windows(TaskBuilder& b, const Anchor& anchor, const PlannedEpilogue& epilogue);

/// `bias` stores one value, or none where there is no bias.
Task lower_attention(TaskBuilder& b, const Anchor& anchor, const kernel::Kernel& bias,
                     bool skips_hidden_keys);
Task lower_paged_attention(TaskBuilder& b, const Anchor& anchor, const kernel::Kernel& terms);

Task lower_extern(TaskBuilder& b, const Anchor& anchor);
Task lower_sort(TaskBuilder& b, Value node);
Task lower_roi_align(TaskBuilder& b, const Anchor& anchor);
Task lower_fft(TaskBuilder& b, const Anchor& anchor);
Task lower_recurrent(TaskBuilder& b, const Anchor& anchor);
Task lower_linear_attention(TaskBuilder& b, const Anchor& anchor);
Task lower_grouped_matmul(TaskBuilder& b, const Anchor& anchor);
/// Has the reference evaluate a node with an extern kernel, where no vector kernel can.
Task lower_by_reference(TaskBuilder& b, Value node);

}  // namespace kiln::cpu
