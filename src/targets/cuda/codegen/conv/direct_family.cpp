#include "targets/cuda/codegen/conv/direct_family.h"

#include "passes/match.h"
#include "support/algorithm.h"
#include "targets/cuda/codegen/conv/shaping.h"
#include "targets/cuda/codegen/gemm/problem.h"
#include "targets/cuda/codegen/spelling.h"

namespace kiln::cuda {
namespace {

/// The distance from each pixel to the next, if there is just one.
std::optional<Dim> pixel_pitch(Value image, const StridedView& view) {
  return joint_stride(image->shape(), view.strides, 0, image->rank() - 1);
}

Value beneath_reshapes(Value x) {
  return x->is<op::Reshape>() ? beneath_reshapes(x->inputs[0]) : x;
}

}  // namespace

bool DirectFamily::serves(Value node) const {
  return node->is<op::Pool>() || (node->is<op::Conv>() && !is_gemm(node));
}

Refusal DirectFamily::why_not(Value node, const Gpu& gpu) const {
  const DType dtype = node->inputs[0]->dtype();
  if (node->conv() && gpu.forced == Forced::Library && gpu.libraries_take(dtype) && gpu.has_cudnn)
    return "the library was asked for";
  if (!is_narrow_float(dtype) && dtype != DType::F32 && !(node->is<op::Pool>() && is_byte(dtype)))
    return fmt::format("there is no kernel for {}", dtype);
  if (Refusal reason = why_no_window_kernel(node, 3)) return reason;
  const WindowGeometry windows(node, 0);
  for (int axis = 0; axis < windows.axes(); ++axis) {
    if (windows.span(axis) > INT32_MAX / node->dim(-1).offset()) return "its windows are too wide";
  }
  return std::nullopt;
}

bool DirectFamily::is_laid_out(Value node) const {
  return !node->conv() || node->inputs[1]->type.layout.empty();
}

bool DirectFamily::can_read(Value node, int operand, const StridedView& view) const {
  if (KernelFamily::can_read(node, operand, view)) return true;
  const auto pitch = operand == 0 ? pixel_pitch(node->inputs[0], view) : std::nullopt;
  return pitch && is_fixed(*pitch, 1 << 16) && view.strides.back() == 1 && exact_div(*pitch, 8) &&
         exact_div(view.offset, 8);
}

bool DirectFamily::has_small_windows(Value node) {
  // What a thread can hold in registers, and what is worth unrolling.
  constexpr int kTallestFilter = 13, kTallestStrip = 64;
  // That kernel loads and converts a pixel again for each column of the filter, which costs more
  // than the memory does once there are more of them than this.
  constexpr int kWidestFilter = 3;
  const WindowGeometry windows(node, 1);
  const int64_t strip =
      windows.span(0) + int64_t{kWindowsPerStrip - 1} * windows.sliding.strides[0];
  return windows.axes() == 2 && windows.taps[0].offset() <= kTallestFilter &&
         strip <= kTallestStrip && (!node->conv() || windows.taps[1].offset() <= kWidestFilter);
}

Value DirectFamily::lay_out_with(Builder& b, Value node, int spare_axis) {
  WindowedNode windows(b, node, spare_axis);
  const auto* pool = node->as<op::Pool>();
  if (!pool) return windows.add(op::Conv{windows.sliding, windows.groups}, node->dtype());
  Value& image = windows.operands.input;
  const Value source = beneath_reshapes(image);
  if (source->applies(ScalarOp::Cast) && is_narrow_float(source->inputs[0]->dtype()) &&
      node->dtype() == DType::F32)
    image = b.reshape(source->inputs[0], image->shape());
  // An image with its channels first would be transposed twice, while a generated kernel reads it
  // in place.
  if (beneath_reshapes(image)->is<op::Transpose>()) return nullptr;
  return windows.add(op::Pool{windows.sliding, windows.taps, pool->reducer}, node->dtype());
}

int64_t DirectFamily::lanes_per_slice(Value node, int width) {
  constexpr int kLine = 128, kSector = 32;
  const int64_t vectors = node->dim(-1).offset() / width;
  const int bytes = width * size_of(node->inputs[0]->dtype());
  for (int64_t lanes = kLine / bytes; lanes < vectors; lanes += kSector / bytes) {
    if (vectors % lanes == 0) return lanes;
  }
  return vectors;
}

void DirectFamily::configure(KernelConfig& config, const Anchor& anchor) {
  const Value node = anchor.node, image = node->inputs[0];
  const auto* pool = node->as<op::Pool>();
  config.set_type("Element", image->dtype())
      .set_type("Result", node->dtype())
      .set_int("THREADS", kThreads)
      .set_int("CHANNELS", node->dim(-1))
      .set_int("PITCH", pixel_pitch(image, anchor.operands[0]).value_or(node->dim(-1)))
      .set_bool("HAS_WEIGHTS", !pool)
      .set_bool("HAS_BIAS", ProductOperands::of(node).bias != nullptr)
      .set_bool("IS_MAXIMUM", pool && pool->reducer == Reducer::Max);
  set_filter(config, taps_of(node), sliding_of(node));
}

std::string DirectFamily::connect_problem(StepBuilder& b, const Anchor& anchor, int axes,
                                          Parameters& parameters) {
  const Value node = anchor.node;
  const ProductOperands operands = ProductOperands::of(node);
  const Value image = operands.input;
  const std::string pointer = pointer_to_const(image->dtype());
  parameters.add(pointer, "image", b.read(anchor.operands[0].base, anchor.operands[0].offset));
  const std::string weights =
      operands.weights ? parameters.add(pointer, "weights", b.read(anchor.operands[1].base))
                       : "nullptr";
  const std::string bias = parameters.add_optional(pointer_to_const(node->dtype()), "bias",
                                                   read_row(b, anchor, operands.bias));
  const std::string backwards = b.add_direction(parameters);
  const Shape pixels = sizes_on_axes(image, axes);
  const std::string sizes = parameters.spell_ints(
      joined(joined({image->dim(0)}, pixels), positions_and_starts(node, axes)));
  return fmt::format("image, {}, {}, {}, int({})", weights, bias, sizes, backwards);
}

}  // namespace kiln::cuda
