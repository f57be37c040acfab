#include "targets/cuda/codegen/gemm/problem.h"

#include <cmath>

#include "ir/products.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

int first_row_axis(Value matmul, int operand) {
  return matmul->inputs[1]->rank() == 2 ? 0 : matmul->inputs[operand]->rank() - 2;
}

Dim batch_of(Value matmul) {
  return product(sublist(matmul->shape(), 0, first_row_axis(matmul, 0)));
}

/// The rows are the axes from `first_row` to the last but one.
std::optional<GemmOperand> strides_as_matrices(const Shape& shape, const Shape& strides,
                                               int first_row) {
  const int last = static_cast<int>(shape.size()) - 1;
  const auto batch_stride = joint_stride(shape, strides, 0, first_row);
  const auto row_stride = joint_stride(shape, strides, first_row, last);
  if (!batch_stride || !row_stride || !is_nonnegative(*batch_stride)) return std::nullopt;
  const Dim rows = product(sublist(shape, first_row, last));
  const Dim& columns = shape[last];
  const Dim between_rows = rows == 1 ? columns : *row_stride;
  const Dim between_columns = columns == 1 ? rows : strides[last];
  if ((columns == 1 || strides[last] == 1) && is_nonnegative(between_rows - columns))
    return GemmOperand{{}, false, between_rows, *batch_stride};
  if ((rows == 1 || *row_stride == 1) && is_nonnegative(between_columns - rows))
    return GemmOperand{{}, true, between_columns, *batch_stride};
  return std::nullopt;
}

/// `across` is the operand's M or N.
TensorMap map_of(const GemmCall& call, const GemmOperand& operand, bool is_k_major,
                 const Dim& across) {
  constexpr int kUnusedStride = 16;  // TMA wants a multiple of 16 even on an axis of size 1.
  const int size = size_of(call.operand_type);
  const bool has_batch = is_batched(call, operand);
  return {
      operand.address,
      call.operand_type,
      {is_k_major ? call.k : across, is_k_major ? across : call.k, has_batch ? call.batch : 1, 1},
      {size * operand.leading_stride, has_batch ? size * operand.batch_stride : kUnusedStride,
       kUnusedStride},
      {},
      call.operand_type == DType::F32};
}

}  // namespace

std::optional<GemmOperand> as_matrices(Value matmul, int operand, const StridedView& view) {
  const Value input = matmul->inputs[operand];
  auto matrices =
      strides_as_matrices(input->shape(), view.strides, first_row_axis(matmul, operand));
  // A dense operand that is empty has strides of zero, and is never read.
  if (!matrices && view == dense_view(input)) matrices = GemmOperand();
  if (matrices) matrices->address.offset = view.offset * size_of(input->dtype());
  return matrices;
}

std::optional<GemmOperand> as_tma_matrices(Value matmul, int operand, const StridedView& view) {
  const auto matrices = as_matrices(matmul, operand, view);
  const int unit = 16 / size_of(matmul->inputs[0]->dtype());
  const bool is_aligned = matrices && exact_div(matrices->address.offset, 16) &&
                          exact_div(matrices->leading_stride, unit) &&
                          (batch_of(matmul) == 1 || exact_div(matrices->batch_stride, unit));
  return is_aligned ? matrices : std::nullopt;
}

bool is_plain_row(Value matmul, int operand, const StridedView& view) {
  return view == dense_view(matmul->inputs[operand]) || (view.strides[0] == 1 && view.offset == 0);
}

Dim rows_of(Value matmul) {
  return product(sublist(matmul->shape(), first_row_axis(matmul, 0), matmul->rank() - 1));
}

Refusal why_no_tensor_cores(Value product, const Gpu& gpu) {
  const DType dtype = product->inputs[0]->dtype();
  const bool is_allowed = product->is_quantised() || is_narrow_float(dtype) ||
                          (dtype == DType::F32 && gpu.options.allows_tf32);
  if (is_allowed && gpu.has_mma_for(dtype)) return std::nullopt;
  return fmt::format("the tensor cores do not take {}", dtype);
}

Refusal why_no_own_gemm(Value matmul, const Gpu& gpu) {
  constexpr int kLargest = (1 << 30) - 16;
  if (gpu.forced == Forced::Library) return "the library was asked for";
  if (!is_fixed(matmul->dim(-1), kLargest) || !is_fixed(terms_per_sum(matmul), kLargest))
    return "N or K is not fixed";
  if (matmul->type.count() == 0) return "the result is empty";
  return std::nullopt;
}

GemmCall describe_gemm(const Anchor& anchor, const Gpu& gpu) {
  const Value node = anchor.node;
  const auto matrices = [&](int operand) {
    const Value input = node->inputs[operand];
    if (input->is<op::Unpack>()) return GemmOperand{{}, true, input->dim(0)};
    return as_matrices(node, operand, anchor.operands[operand]).value();
  };
  return {.operand_type = node->inputs[0]->dtype(),
          .result_type = node->dtype(),
          .allows_tf32 = gpu.options.allows_tf32,
          .batch = batch_of(node),
          .m = rows_of(node),
          .n = node->dim(-1),
          .k = terms_per_sum(node),
          .a = matrices(0),
          .b = matrices(1)};
}

GemmCall connect_gemm(StepBuilder& b, const Anchor& anchor) {
  GemmCall call = describe_gemm(anchor, b.gpu());
  call.a.address.buffer = b.read(anchor.operands[0].base).buffer;
  call.b.address.buffer = b.read(anchor.operands[1].base).buffer;
  call.bias = read_row(b, anchor, ProductOperands::of(anchor.node).bias);
  count_flops(b, {anchor.node});
  return call;
}

std::optional<Address> read_row(StepBuilder& b, const Anchor& anchor, Value operand) {
  if (!operand) return std::nullopt;
  return b.read(anchor.view_of(operand).base);
}

std::string connect_scale_and_bias(StepBuilder& b, const Anchor& anchor, const GemmCall& call,
                                   Parameters& parameters) {
  const Value scale = ProductOperands::of(anchor.node).scale;
  const std::string type = pointer_to_const(scale ? DType::F32 : call.result_type);
  const std::string first = parameters.add_optional(type, "scale", read_row(b, anchor, scale));
  return first + ", " + parameters.add_optional(type, "bias", call.bias);
}

void count_flops(StepBuilder& b, const std::vector<Value>& products) {
  constexpr double kWithoutTensorCores = 16;
  b.step.flops = 0;
  for (const Value node : products) b.step.flops += 2 * node->type.count() * terms_per_sum(node);
  const DType dtype = products.back()->inputs[0]->dtype();
  const bool has_tensor_cores =
      size_of(dtype) <= 2 || (dtype == DType::F32 && b.gpu().options.allows_tf32);
  b.step.flop_cost = has_tensor_cores ? size_of(dtype) / 2.0 : kWithoutTensorCores;
}

bool is_batched(const GemmCall& call, const GemmOperand& operand) {
  return call.batch != 1 && operand.batch_stride != 0;
}

OperandMaps maps_of(const GemmCall& call) {
  return {map_of(call, call.a, !call.a.is_column_major, call.m),
          map_of(call, call.b, call.b.is_column_major, call.n)};
}

void set_filter(KernelConfig& config, const Shape& taps, const op::Sliding& sliding) {
  int axis = static_cast<int>(taps.size()) - 3;
  for (const char name : {'D', 'H', 'W'}) {
    config.set_int(fmt::format("FILTER_{}", name), axis < 0 ? 1 : taps[axis])
        .set_int(fmt::format("STRIDE_{}", name), axis < 0 ? 1 : sliding.strides[axis])
        .set_int(fmt::format("DILATION_{}", name), axis < 0 ? 1 : sliding.dilations[axis]);
    ++axis;
  }
}

std::string connect_next_weights(StepBuilder& b, const Anchor& anchor, int64_t most_bytes,
                                 Parameters& parameters) {
  // Weights that L2 evicts before their use are read twice, and many cards have only 2 to 6 MB.
  most_bytes = std::min<int64_t>(most_bytes, b.gpu().l2_capacity / 4);
  const Value next = b.next_weights;
  parameters.add("const char*", "next_weights",
                 b.address_of(next ? next : anchor.operands[1].base));
  parameters.add("i64", "next_bytes",
                 next ? 16 * floor_div(minimum(next->type.bytes(), most_bytes), 16) : Dim(0));
  return "NextWeights{next_weights, u32(next_bytes)}";
}

Dim library_time(const GemmCall& call, const Gpu& gpu) {
  constexpr int kRows = 64;
  // It has no fast kernel for rows that do not start at multiples of 16 bytes.
  constexpr double kUnalignedSlowdown = 4;
  const int64_t read = call.k.offset() * size_of(call.operand_type);
  const int64_t written = call.n.offset() * size_of(call.result_type);
  const double weight_bytes = static_cast<double>(call.n.offset()) * static_cast<double>(read);
  const double row_time = std::max(
      (written % 16 == 0 ? 1 : kUnalignedSlowdown) * weight_bytes / gpu.costs.library_operand_bytes,
      static_cast<double>(read + written) / gpu.costs.dram_bytes);
  const auto whole = [](double time) { return static_cast<int64_t>(std::ceil(time)); };
  return gpu.costs.library_launch +
         maximum(ceil_div(call.batch * call.m, kRows) * whole(kRows * row_time),
                 whole(weight_bytes / gpu.costs.l2_bytes));
}

}  // namespace kiln::cuda
