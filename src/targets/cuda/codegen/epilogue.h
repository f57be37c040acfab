#pragma once

#include "kernel/fusion.h"
#include "targets/cuda/codegen/step_builder.h"

/// The generated side of kernels/common/epilogue.cuh.
namespace kiln::cuda {

/// All that a kernel does with its accumulators: an op's epilogues, and a plain store if others
/// read the anchor's result too.
class Epilogue {
 public:
  Epilogue(StepBuilder& b, const kernel::FusedOp& op);

  /// These two are as in EpilogueMap. A tile's width must be a multiple of the block.
  int parts() const { return parts_[0].map.parts; }
  int64_t block() const;
  /// One that suits all the epilogues and is a multiple of 8, if there is one.
  std::optional<int64_t> pair_distance() const;
  /// Whether it only stores long rows that are not whole vectors, as a vocabulary's often are.
  bool stores_unaligned_rows() const;
  /// A tensor laid out like the result, of which it reads the element beside each, or null.
  Value residual() const;
  /// About how many plain stores it is worth: more with a residual, and more again if unaligned.
  int effort() const;
  /// Whether it loads something for each row, as rotary does, and has too few registers to keep
  /// enough of those loads in flight.
  bool waits_for_loads() const;
  /// The elements in a vector, and the most vectors that a thread has registers for.
  int vector_width() const;
  int most_items() const;
  /// Whether it loads 8-bit integers, as for a quantised residual.
  bool reads_bytes() const;

  /// A lambda that takes a Kernel::Fragment with vectors of `width`. Adds what it needs to
  /// `parameters`.
  std::string lambda(Parameters& parameters, int width) const;

 private:
  struct Part {
    kernel::Kernel kernel;
    kernel::EpilogueMap map;
    Parameters parameters;
  };

  Value result_;
  bool only_stores_;
  std::vector<Part> parts_;
};

/// Whether the result of a pair's producer is its accumulators, each finished where it lies.
bool can_stay_in_registers(const kernel::FusedOp& producer);
/// A lambda that finishes those, given a Kernel::OperandFragment with vectors of `width`.
std::string lambda_between(StepBuilder& b, const kernel::FusedOp& producer, int width,
                           Parameters& parameters);

/// Wraps code that works on `tile`, which is a Kernel::OperandFragment.
std::string operand_lambda(const std::string& block);

/// Whether it applies a function that takes many instructions, such as GELU.
bool has_costly_function(const kernel::Kernel& kernel);

}  // namespace kiln::cuda
