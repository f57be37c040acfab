#include "replay/plan_text.h"

#include "support/algorithm.h"
#include "support/text.h"

namespace kiln::cuda {
namespace {

std::string describe(const Dim& dim) { return fmt::format("{}", dim); }
std::string describe(const FaultRecords& records) {
  return fmt::format("faults+{}", records.first);
}
std::string describe(OverflowFlag) { return "overflow"; }
std::string describe(Round) { return "round"; }

std::string describe(const Address& address) {
  return fmt::format("b{}+{}", address.buffer, address.offset);
}

std::string describe(const TensorMap& map) {
  std::string text =
      fmt::format("map({} {} extents={} strides={} box={} tf32={} swizzled={}",
                  describe(map.address), map.dtype, bracketed(map.extents), bracketed(map.strides),
                  bracketed(map.box), map.rounds_to_tf32, map.is_swizzled);
  for (const auto& [first, count, stride] : map.windows)
    text += fmt::format(" starts={}:{}:{}", first, count, stride);
  return text + ")";
}

std::string describe(const KernelCall& call) {
  const auto arguments = mapped(call.arguments, [](const Argument& argument) {
    return std::visit([](const auto& value) { return describe(value); }, argument);
  });
  return fmt::format("<{}:{}> blocks={} threads={} shared={} rounds={} ({})", call.module,
                     call.entry, call.blocks, call.threads, call.shared_bytes, call.rounds,
                     join(arguments));
}

std::string describe(const GemmOperand& matrix) {
  return fmt::format("({} column_major={} strides={}, {})", describe(matrix.address),
                     matrix.is_column_major, matrix.leading_stride, matrix.batch_stride);
}

std::string describe(const GemmCall& call) {
  return fmt::format("cublas {} to {} tf32={} batch={} m={} n={} k={} a={} b={} bias={} d={}",
                     call.operand_type, call.result_type, call.allows_tf32, call.batch, call.m,
                     call.n, call.k, describe(call.a), describe(call.b),
                     call.bias ? describe(*call.bias) : "none", describe(call.result));
}

std::string describe(const ConvolutionCall& call) {
  const auto array = [](const ConvolutionCall::Array& x) {
    return describe(x.address) + bracketed(x.shape);
  };
  return fmt::format("cudnn {} tf32={} before={} strides={} dilations={} x={} w={} y={} adds={}",
                     call.dtype, call.allows_tf32, bracketed(call.sliding.before),
                     bracketed(call.sliding.strides), bracketed(call.sliding.dilations),
                     array(call.image), array(call.weights), array(call.result), call.adds);
}

std::string describe(const CopyCall& call) {
  return fmt::format("copy b{} to b{}", call.source, call.target);
}

std::string describe(const ClearCall& call) { return fmt::format("clear b{}", call.target); }

}  // namespace

std::string to_text(const LaunchPlan& plan) {
  std::string text =
      fmt::format("plan reuses={} branches={}\n", plan.reuses_buffers, plan.may_branch);
  for (size_t i = 0; i < plan.buffers.size(); ++i) {
    const plan::Buffer& buffer = plan.buffers[i];
    const std::array kinds = {"input", "output", "temporary"};
    text += fmt::format("b{} {} {} bytes={} overwrites={}\n", i, kinds[buffer.kind],
                        buffer.position, buffer.bytes, bracketed(buffer.overwrites));
  }
  for (size_t i = 0; i < plan.steps.size(); ++i) {
    const plan::Step& step = plan.steps[i];
    text += fmt::format("step reads={} writes={} scratch={} finds_faults={}  # {}\n",
                        bracketed(step.reads), bracketed(step.writes), bracketed(step.scratch),
                        step.finds_faults, step.name);
    for (const Variant& variant : plan.variants[i]) {
      text += fmt::format("  variant ns={} scratch={}  # {}\n", variant.nanoseconds,
                          bracketed(variant.scratch), variant.name);
      for (const Guard& guard : variant.guards)
        text += fmt::format("    guard {} <= {}  # {}\n", guard.value, guard.limit, guard.what);
      for (const Call& call : variant.calls)
        text += "    " + std::visit([](const auto& x) { return describe(x); }, call) + "\n";
    }
  }
  return text;
}

}  // namespace kiln::cuda
