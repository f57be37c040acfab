#include "support/text.h"
#include "targets/cuda/codegen/epilogue.h"
#include "targets/cuda/codegen/spelling.h"
#include "targets/cuda/codegen/windows.h"

namespace kiln::cuda {
namespace {

using fmt::arg;

constexpr int kThreads = 128;

constexpr std::string_view kChannelwiseKernel = R"(#include <prelude.cuh>

using Element = {element};
using Result = {result};
constexpr int THREADS = {threads}, CHANNELS = {channels}, PITCH = {pitch}, ITEMS = {items}, V = {width};
constexpr int COLUMNS = {columns};
constexpr bool HAS_WEIGHTS = {has_weights}, HAS_BIAS = {has_bias}, IS_MAXIMUM = {is_maximum};
constexpr bool HAS_LAST_BIAS = {has_last_bias};
{sliding}#include <{header}.cuh>

ENTRY(THREADS, 1) {name}({parameters}) {{
  slide({{image, {weights}, {bias}, {sizes}, int(backwards)}}, {matmul}[&](const Chunk& chunk) {{
{epilogue}  }});
}}
)";

/// The distance from each pixel to the next, if there is just one.
std::optional<Dim> pitch_of(Value image, const Layout& layout) {
  return joint_stride(image->shape(), layout.strides, 0, 3);
}

/// The further arguments of a pair's kernel.
std::string connect_matmul(StepBuilder& b, const kernel::Bundle& pair, Parameters& parameters) {
  const std::vector<Layout>& operands = pair.head->operands;
  parameters.add("const Element*", "last_weights", b.read(operands[1].base));
  if (operands.size() == 3) parameters.add("const Result*", "last_bias", b.read(operands[2].base));
  return fmt::format("last_weights, {}, [&](const Middle& tile) {{\n{}  }}, ",
                     operands.size() == 3 ? "last_bias" : "nullptr",
                     hand_over(b, *pair.leader, 8, parameters));
}

}  // namespace

bool channelwise_can_read(Value node, int operand, const Layout& layout) {
  const auto pitch = operand == 0 ? pitch_of(node->inputs[0], layout) : std::nullopt;
  return pitch && is_fixed(*pitch, 1 << 16) && layout.strides[3] == 1 && exact_div(*pitch, 8) &&
         exact_div(layout.offset, 8);
}

void lower_channelwise(StepBuilder& b, const kernel::Bundle& bundle) {
  const bool is_pair = bundle.leader != nullptr;
  const Group& group = is_pair ? *bundle.leader->head : *bundle.head;
  const Value node = group.root, image = node->inputs[0];
  const std::vector<Layout>& operands = group.operands;
  const Epilogue epilogue(b, bundle);
  const op::Sliding& sliding = sliding_of(node);
  const auto* pool = node->as<op::Pool>();

  Parameters parameters;
  const std::string code = epilogue.code(parameters),
                    matmul = is_pair ? connect_matmul(b, bundle, parameters) : "";
  parameters.add("const Element*", "image", b.read(operands[0].base, operands[0].offset));
  if (!pool) parameters.add("const Element*", "weights", b.read(operands[1].base));
  if (operands.size() == 3) parameters.add("const Result*", "bias", b.read(operands[2].base));
  b.add_direction(parameters);
  parameters.add_sizes(code + matmul);
  const std::string sizes =
      parameters.add_ints({image->dim(0), image->dim(1), image->dim(2), node->dim(1), node->dim(2),
                           -sliding.before[0], -sliding.before[1]});

  const int items =
      is_pair ? kMostWindowsToAThread : std::min(kMostWindowsToAThread, epilogue.most_items());
  const std::string name = b.step.name + "_channelwise";
  const int module = b.add_module(fmt::format(
      kChannelwiseKernel, arg("element", storage_type(image->dtype())),
      arg("result", storage_type(node->dtype())), arg("threads", kThreads),
      arg("channels", node->dim(3)),
      arg("pitch", pitch_of(image, operands[0]).value_or(node->dim(3))), arg("items", items),
      arg("width", epilogue.vector_width()), arg("columns", bundle.head->root->dim(-1)),
      arg("matmul", matmul), arg("header", is_pair ? "channelwise_pair" : "channelwise"),
      arg("has_last_bias", is_pair && bundle.head->operands.size() == 3), arg("has_weights", !pool),
      arg("has_bias", operands.size() == 3),
      arg("is_maximum", pool && pool->reducer == Reducer::Max),
      arg("sliding", spell_sliding(taps_of(node), sliding)), arg("name", name),
      arg("parameters", join(parameters.declarations)),
      arg("weights", pool ? "nullptr" : "weights"),
      arg("bias", operands.size() == 3 ? "bias" : "nullptr"), arg("sizes", sizes),
      arg("epilogue", code)));
  const Dim threads = node->dim(0) * ceil_div(node->dim(1), items) * node->dim(2) *
                      (is_pair ? 4 : floor_div(node->dim(3), epilogue.vector_width()));
  // The kernel counts threads in 32 bits, so with more the launch is refused.
  const Dim blocks = ceil_div(threads, kThreads) + plan::forbid_excess(threads, INT32_MAX);
  b.step.variants.push_back(
      {0, {plan::KernelCall{module, name, blocks, kThreads, 0, parameters.arguments}}});
}

}  // namespace kiln::cuda
