#include "support/algorithm.h"
#include "support/text.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/codegen/step_builder.h"

namespace graphkiln::cuda {
namespace {

constexpr int kSharedBytes = 227 * 1024;
/// TMA wants addresses and strides in multiples of 16 bytes.
constexpr int kAlignedElements = 8;

struct Tiling {
  int consumers, key_block;
  int tile_time;  ///< Relative, and for the same keys: fewer warpgroups hide less of the softmax.
};

std::vector<Tiling> tilings_for(int64_t head_size, bool bias_varies_by_query) {
  if (bias_varies_by_query) return {{2, 64, 1}};
  if (head_size > 64) return {{2, 128, 1}};
  return {{2, 128, 151}, {3, 128, 194}, {4, 64, 256}};
}

/// `shape` has the axes (batch, head, row, element).
plan::TensorMap tensor_map(const plan::Address& address, DType dtype, const Shape& shape,
                           const Shape& strides, int box_rows) {
  const auto bytes = [&](int axis) {
    return (shape[axis] == 1 ? kAlignedElements : strides[axis]) * size_of(dtype);
  };
  return {address,
          dtype,
          {shape[3], shape[2], shape[1], shape[0]},
          {bytes(2), bytes(1), bytes(0)},
          {64, box_rows}};
}

bool varies_by_query(const kernel::Kernel& bias, const Dim& query) {
  return !bias.stores.empty() &&
         std::ranges::any_of(bias.needed_by({bias.stores[0].value}, true), [&](int value) {
           const Dim* expression = bias.instructions[value].expression();
           return expression && expression->mentions(query);
         });
}

std::string bias_body(const kernel::Kernel& bias) {
  if (bias.stores.empty()) return "  return 0;\n";
  Emitter out(bias, {"batch", "head", "query", "key"});
  out.compute({bias.stores[0].value});
  out.line(fmt::format("return {};", out.element(bias.stores[0].value)));
  return out.code();
}

constexpr std::string_view kSource = R"(#include <prelude.cuh>

using Element = {element};
constexpr int KEY_SIZE = {key_size}, VALUE_SIZE = {value_size}, CONSUMERS = {consumers}, KEY_BLOCK = {key_block};
constexpr float SCALE = {scale};
constexpr bool ZERO_HIDDEN_ROWS = {zero_hidden_rows}, BIAS_VARIES_BY_QUERY = {varies};

struct Bias {{
{members}
DEVICE float operator()(i64 batch, i64 head, i64 query, i64 key) const {{
{bias}}}
}};

#include <attention.cuh>

ATTENTION_ENTRY attention_kernel({parameters}) {{
  attend(q, k, v, out, {{{problem}}}, {{{captures}}});
}}
)";

}  // namespace

bool has_attention_kernel(Value node, const DeviceInfo& device) {
  const auto fits = [](const Dim& size) {
    return size.is_constant() && size.offset() > 0 && size.offset() <= 128 &&
           size.offset() % kAlignedElements == 0;
  };
  const double scale = node->as<op::Attention>()->scale;
  return device.has_wgmma() && is_narrow_float(node->dtype()) && fits(node->inputs[0]->dim(3)) &&
         fits(node->dim(3)) && scale > 1e-30 && scale < 1e30;
}

bool attention_can_read(Value node, int operand, const Layout& layout) {
  for (int axis = 0; axis < 3; ++axis) {
    const Dim& stride = layout.strides[axis];
    if (node->inputs[operand]->dim(axis) == 1) continue;
    if (stride == 0 || !is_nonnegative(stride) || !exact_div(stride, kAlignedElements))
      return false;
  }
  return layout.strides[3] == 1 && exact_div(layout.offset, kAlignedElements);
}

void lower_attention(StepBuilder& b, const Group& group, const kernel::Kernel& bias) {
  const Value node = group.root;
  const op::Attention& attention = *node->as<op::Attention>();
  const Dim batch = node->dim(0), queries = node->dim(1), heads = node->dim(2),
            keys = node->inputs[1]->dim(2);
  const int64_t key_size = node->inputs[0]->dim(3).offset(), value_size = node->dim(3).offset();

  const std::string body = bias_body(bias);
  const bool varies = varies_by_query(bias, Dim::index(2, queries));
  Parameters captures = b.inputs_of(bias);
  captures.add_sizes(body);

  Parameters parameters = captures;
  const std::string_view map_type = "const GRID_CONSTANT TensorMap";
  for (int i = 0; i < 3; ++i) {
    const Layout& layout = group.operands[i];
    parameters.add(map_type, std::string(1, "qkv"[i]),
                   tensor_map(b.read(layout.base, layout.offset), node->dtype(),
                              node->inputs[i]->shape(), layout.strides, 64));
  }
  const Axes heads_first = {0, 2, 1, 3};
  parameters.add(map_type, "out",
                 tensor_map(b.write(node), node->dtype(), select(node->shape(), heads_first),
                            select(strides_of(node->shape()), heads_first), 16));
  const Shape sizes = {batch, heads, floor_div(heads, node->inputs[1]->dim(1)), queries, keys};
  const std::string problem =
      join(mapped(sizes, [](const Dim& size) { return fmt::format("int({})", spell(size)); }));
  parameters.add_sizes(problem);

  for (const Tiling& tiling : tilings_for(std::max(key_size, value_size), varies)) {
    using fmt::arg;
    const std::string source = fmt::format(
        kSource, arg("element", storage_type(node->dtype())), arg("key_size", key_size),
        arg("value_size", value_size), arg("consumers", tiling.consumers),
        arg("key_block", tiling.key_block), arg("scale", spell_number(DType::F32, attention.scale)),
        arg("zero_hidden_rows", attention.zero_hidden_rows), arg("varies", varies),
        arg("members", join(mapped(captures.declarations,
                                   [](const std::string& member) { return member + ";"; }),
                            " ")),
        arg("bias", body), arg("parameters", join(parameters.declarations)),
        arg("problem", problem), arg("captures", join(captures.names)));
    const Dim tiles = batch * heads * ceil_div(queries, 64 * tiling.consumers);
    const int processors = b.device().processors;
    const plan::KernelCall call{
        b.add_module(source),         "attention_kernel", minimum(tiles, processors),
        128 * (tiling.consumers + 1), kSharedBytes,       parameters.arguments};
    b.step.variants.push_back({ceil_div(tiles, processors) * tiling.tile_time, {call}});
  }
  b.step.flops = 2 * batch * heads * queries * keys * (key_size + value_size);
  b.clear_if_empty(node, keys);
}

}  // namespace graphkiln::cuda
