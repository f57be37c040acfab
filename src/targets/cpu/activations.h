#pragma once

#include "kernel/kernel.h"
#include "targets/cpu/vectors/kernels.h"

/// Activations that a kernel spells out in several instructions, and that the vectors do in one
/// step. Each function is given the last of them. Operands are the numbers of instructions.
namespace kiln::cpu {

/// The x of x * sigmoid(x).
std::optional<int> operand_of_silu(const kernel::Kernel& kernel, const kernel::Instruction& last);

/// The slope of select(x < 0, x * slope, x).
std::optional<int> slope_of_leaky_relu(const kernel::Kernel& kernel,
                                       const kernel::Instruction& last);

struct HardSwishOf {
  int operand;
  HardSwish gate;
};
std::optional<HardSwishOf> as_hard_swish(const kernel::Kernel& kernel,
                                         const kernel::Instruction& last);

}  // namespace kiln::cpu
