#include "targets/cuda/codegen/matmul.h"

#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::cuda {
namespace {

/// An operand as a batch of matrices whose rows are the axes from `first_row` to the last but one.
std::optional<plan::Matrix> as_matrix(const Shape& shape, const Shape& strides, int first_row) {
  const int last = static_cast<int>(shape.size()) - 1;
  const auto batch_stride = joint_stride(shape, strides, 0, first_row),
             row_stride = joint_stride(shape, strides, first_row, last);
  if (!batch_stride || !row_stride || !is_nonnegative(*batch_stride)) return std::nullopt;
  const Dim rows = product(sublist(shape, first_row, last)), &columns = shape[last];
  const Dim between_rows = rows == 1 ? columns : *row_stride,
            between_columns = columns == 1 ? rows : strides[last];
  if ((columns == 1 || strides[last] == 1) && is_nonnegative(between_rows - columns)) {
    return plan::Matrix{{}, false, between_rows, *batch_stride};
  }
  if ((rows == 1 || *row_stride == 1) && is_nonnegative(between_columns - rows)) {
    return plan::Matrix{{}, true, between_columns, *batch_stride};
  }
  return std::nullopt;
}

/// Against one matrix, all the leading axes are rows.
int first_row_axis(Value node, int operand) {
  return node->inputs[1]->rank() == 2 ? 0 : node->inputs[operand]->rank() - 2;
}

bool is_aligned(const plan::Matrix& matrix, DType dtype, bool is_batched) {
  const int unit = 16 / size_of(dtype);
  return exact_div(matrix.address.offset, 16) && exact_div(matrix.leading_stride, unit) &&
         (!is_batched || exact_div(matrix.batch_stride, unit));
}

bool can_map(const plan::MatMulCall& call) {
  return is_aligned(call.a, call.operand_type, call.batch != 1) &&
         is_aligned(call.b, call.operand_type, call.batch != 1);
}

bool may_use_ours(Value node, const DeviceInfo& device, const LoweringOptions& options) {
  return allows_wgmma(device, options) && node->is<op::MatMul>() && node->type.count() != 0 &&
         has_fixed_matrix(node);
}

bool fits_float_kernel(const plan::MatMulCall& call) {
  return call.operand_type == DType::F32 && !call.allows_tf32 && call.batch == 1 &&
         !call.a.is_column_major && can_map(call);
}

/// Has the variants so far, which cannot read packed weights, write them out before they start.
void unpack_first(StepBuilder& b, const Group& head, const plan::MatMulCall& call) {
  if (!head.root->inputs[1]->is<op::Unpack>()) return;
  for (plan::Variant& variant : b.step.variants)
    begin_with(variant, launch_unpacking(b, head, call), call.b.address.buffer);
}

void add_fused_kernels(StepBuilder& b, const MatMulStep& step, const plan::MatMulCall& call,
                       const LoweringOptions& options) {
  const kernel::Bundle& bundle = step.bundle;
  const Epilogue epilogue(b, bundle);
  const bool streams = can_stream(*bundle.head, b.device(), options);
  const auto prologue =
      bundle.prologue && !streams ? Prologue::of(*bundle.prologue, *bundle.head) : std::nullopt;
  Product product{.call = call,
                  .parts = epilogue.parts(),
                  .block = epilogue.block(),
                  .can_split = !epilogue.is_skewed(),
                  .effort = epilogue.effort(),
                  .has_prologue = prologue.has_value()};
  if (bundle.head->root->multiplies_levels())
    return add_wgmma_variants(b, step, product, {maps_of(call), prologue, epilogue}, options);
  const bool has_tails = !bundle.kernels.empty();
  plan::Variant& library = b.step.variants[0];
  library.cost = options.forces_ours() ? plan::kForbidden : product.library_time(has_tails);
  if (has_tails) library.calls.emplace_back(epilogue.launch_apart(b));
  if (!bundle.stores_head) library.scratch = {call.result.buffer};
  if (prologue) {
    product.call.a = prologue->source(b);
    begin_with(library, prologue->launch_apart(b), call.a.address.buffer);
  }
  add_wgmma_variants(b, step, product, {maps_of(product.call), prologue, epilogue}, options);
  unpack_first(b, *bundle.head, call);
  if (!streams) return;
  std::optional<plan::KernelCall> first;
  if (bundle.prologue) {
    first = launch_for_rows(b, *bundle.prologue);
    for (plan::Variant& variant : b.step.variants)
      begin_with(variant, *first, call.a.address.buffer);
  }
  add_row_variants(b, step, call, epilogue, first);
}

}  // namespace

void begin_with(plan::Variant& variant, const plan::KernelCall& launch, int buffer) {
  variant.calls.insert(variant.calls.begin(), launch);
  variant.scratch.push_back(buffer);
}

std::string connect_ahead(StepBuilder& b, const MatMulStep& step, int64_t most_bytes,
                          Parameters& parameters) {
  const Value next = step.next_weights;
  parameters.add("const char*", "ahead",
                 b.address_of(next ? next : step.bundle.head->operands[1].base));
  parameters.add("i64", "bytes_ahead",
                 next ? 16 * floor_div(minimum(next->type.bytes(), most_bytes), 16) : Dim(0));
  return "Ahead{ahead, u32(bytes_ahead)}";
}

plan::MatMulCall describe_matmul(const Group& group, const LoweringOptions& options) {
  const Value node = group.root;
  const auto matrix = [&](int operand) {
    const Layout& layout = group.operands[operand];
    const Value input = node->inputs[operand];
    if (input->is<op::Unpack>()) return plan::Matrix{{}, true, input->dim(0)};
    // A dense operand that is empty has strides of zero, and is never read.
    plan::Matrix result = as_matrix(input->shape(), layout.strides, first_row_axis(node, operand))
                              .value_or(plan::Matrix());
    if (operand == 1 && node->multiplies_levels())
      result.is_column_major = true, result.leading_stride = input->dim(-2);
    result.address.offset = layout.offset * size_of(input->dtype());
    return result;
  };
  const int first_row = first_row_axis(node, 0);
  return {.operand_type = node->inputs[0]->dtype(),
          .result_type = node->dtype(),
          .allows_tf32 = options.allows_tf32,
          .batch = product(sublist(node->shape(), 0, first_row)),
          .rows = product(sublist(node->shape(), first_row, node->rank() - 1)),
          .columns = node->dim(-1),
          .depth = node->inputs[0]->dim(-1),
          .a = matrix(0),
          .b = matrix(1)};
}

bool matmul_can_read(Value node, int operand, const Layout& layout) {
  const Value input = node->inputs[operand];
  if (input->is<op::Unpack>()) return false;
  if (operand == 2) return input->rank() == 1 && layout.strides[0] == 1 && layout.offset == 0;
  auto matrix = as_matrix(input->shape(), layout.strides, first_row_axis(node, operand));
  if (!matrix || !node->multiplies_levels()) return matrix.has_value();
  matrix->address.offset = layout.offset;
  return operand == 0 && !matrix->is_column_major && is_aligned(*matrix, input->dtype(), true);
}

bool has_fixed_matrix(Value node) {
  constexpr int kLargest = (1 << 30) - 16;
  return is_fixed(node->dim(-1), kLargest) && is_fixed(node->inputs[0]->dim(-1), kLargest);
}

Value lay_out_levels(Builder& b, Value node) {
  const Dim depth = 16 * ceil_div(node->inputs[0]->dim(-1), 16),
            columns = maximum(node->dim(-1), 8);
  const auto widen = [&](Value x, const Dim& width) { return b.pad(x, x->rank() - 1, width, 0); };
  const Value matrix = widen(node->inputs[1], columns);
  // A plain transpose of a weight would be left as a view.
  const Value by_columns = widen(b.transpose(b.unsqueeze(matrix, {0})), depth);
  Shape shape = matrix->shape();
  shape.end()[-2] = depth;
  Values operands = {widen(node->inputs[0], depth), b.reshape(by_columns, shape)};
  if (node->inputs.size() == 3) operands.push_back(widen(node->inputs[2], columns));
  Type type = node->type;
  type.shape.back() = columns;
  return b.slice(b.add(node->op, operands, type), node->rank() - 1, 0, node->dim(-1));
}

double flop_cost_of(DType dtype, const LoweringOptions& options) {
  const bool has_tensor_cores = size_of(dtype) <= 2 || (dtype == DType::F32 && options.allows_tf32);
  return has_tensor_cores ? size_of(dtype) / 2.0 : 16;
}

std::vector<std::string> matmul_choices() {
  return joined({"library", "ours", "paired", "rows"},
                mapped(all_tilings(), std::mem_fn(&Tiling::name)));
}

bool allows_wgmma(const DeviceInfo& device, const LoweringOptions& options) {
  return device.has_wgmma() && options.passes.has(Pass::UseWgmma) && !options.forces_library();
}

bool wgmma_takes(DType dtype, const DeviceInfo& device, const LoweringOptions& options) {
  return allows_wgmma(device, options) && (is_level_type(dtype) || is_narrow_float(dtype) ||
                                           (dtype == DType::F32 && options.allows_tf32));
}

bool suits_wgmma(Value node, const DeviceInfo& device, const LoweringOptions& options) {
  if (!may_use_ours(node, device, options)) return false;
  const DType dtype = node->inputs[0]->dtype();
  return wgmma_takes(dtype, device, options) &&
         exact_div(node->inputs[0]->dim(-1), 16 / size_of(dtype)).has_value();
}

bool fits_wgmma(const Group& group, const DeviceInfo& device, const LoweringOptions& options) {
  if (!suits_wgmma(group.root, device, options)) return false;
  const plan::MatMulCall call = describe_matmul(group, options);
  // The tensor cores transpose only what has 16 bits.
  return can_map(call) && (is_narrow_float(call.operand_type) ||
                           (!call.a.is_column_major && call.b.is_column_major));
}

void lower_matmul(StepBuilder& b, const MatMulStep& step, const LoweringOptions& options) {
  const Group& group = *step.bundle.head;
  const Value node = group.root;
  plan::MatMulCall call = describe_matmul(group, options);
  const Value first = group.operands[0].base;
  call.a.address.buffer = (step.bundle.prologue ? b.address_of(first) : b.read(first)).buffer;
  call.b.address.buffer = b.read(group.operands[1].base).buffer;
  if (node->inputs[1]->is<op::Unpack>()) call.b.address = b.spare(node->inputs[1]->type.bytes());
  call.result = step.bundle.stores_head ? b.write(node) : b.address_of(node);
  if (group.operands.size() == 3) call.bias = b.read(group.operands[2].base);
  b.step.flops = 2 * node->type.count() * call.depth;
  b.step.flop_cost = flop_cost_of(call.operand_type, options);
  if (node->multiplies_levels()) {
    ensure(fits_wgmma(group, b.device(), options), "a product of levels has no kernel");
    return add_fused_kernels(b, step, call, options);
  }
  b.step.variants.push_back({0, {call}, "library"});
  if (fits_wgmma(group, b.device(), options)) return add_fused_kernels(b, step, call, options);
  if (may_use_ours(node, b.device(), options) && fits_float_kernel(call)) {
    b.step.variants[0].cost = options.forces_ours() ? plan::kForbidden : cublas_float_cost(call);
    add_float_variant(b, call, maps_of(call));
  }
  unpack_first(b, group, call);
  b.clear_if_empty(call.result, call.depth);
}

}  // namespace kiln::cuda
