#include "targets/cpu/activations.h"

#include "support/algorithm.h"

namespace kiln::cpu {

using namespace kernel;
using enum ScalarOp;

std::optional<int> operand_of_silu(const Kernel& kernel, const Instruction& last) {
  if (!last.applies(Mul)) return std::nullopt;
  for (const int side : {0, 1}) {
    const Instruction& gate = kernel.instructions[last.operands[side]];
    if (gate.applies(Sigmoid) && gate.operands[0] == last.operands[1 - side])
      return gate.operands[0];
  }
  return std::nullopt;
}

std::optional<int> slope_of_leaky_relu(const Kernel& kernel, const Instruction& last) {
  if (!last.applies(Select)) return std::nullopt;
  const Instruction &test = kernel.instructions[last.operands[0]],
                    &scaled = kernel.instructions[last.operands[1]];
  const int x = last.operands[2];
  if (!test.applies(Less) || test.operands[0] != x || !scaled.applies(Mul) ||
      !contains(scaled.operands, x))
    return std::nullopt;
  const auto* zero = kernel.instructions[test.operands[1]].as<Literal>();
  if (!zero || zero->value != 0) return std::nullopt;
  return scaled.operands[scaled.operands[0] == x ? 1 : 0];
}

std::optional<HardSwishOf> as_hard_swish(const Kernel& kernel, const Instruction& last) {
  if (!last.applies(Mul)) return std::nullopt;
  for (const int side : {0, 1}) {
    const int x = last.operands[1 - side];
    int rest = last.operands[side];
    const auto peel = [&](ScalarOp function, float& constant) {
      const Instruction& in = kernel.instructions[rest];
      if (rest == x || !in.applies(function)) return false;
      const auto* literal = kernel.instructions[in.operands[1]].as<Literal>();
      if (!literal || !std::isfinite(literal->value)) return false;
      constant = static_cast<float>(literal->value);
      rest = in.operands[0];
      return true;
    };
    HardSwish gate;
    if (!peel(Min, gate.high) || !peel(Max, gate.low) || !peel(Add, gate.offset)) continue;
    // Paddle writes x * clamp(x + 3, 0, 6), and divides afterwards.
    peel(Mul, gate.slope);
    if (rest == x) return HardSwishOf{x, gate};
  }
  return std::nullopt;
}

}  // namespace kiln::cpu
