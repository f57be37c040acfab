#pragma once

#include "kernel/bundles.h"
#include "targets/cuda/codegen/emitter.h"
#include "targets/cuda/codegen/step_builder.h"

namespace kiln::cuda {

/// A pointwise kernel that a matmul can run on a range of its columns. Each visit reads the sum at
/// its own row and column, and may read others in that row.
struct Tail {
  kernel::Kernel kernel;  ///< With its variables in the order of the sums.
  Emitter::Sums sums;
  int64_t width;
  /// With two, as for SwiGLU, it has half the columns and reads a sum from each half.
  int parts = 1;
  /// Otherwise it reads within aligned blocks of this many columns, as rotary does within a head.
  int64_t block = 1;
  /// Zero if it reads only its own. Else, if columns are paired by swapping the halves of runs that
  /// are twice this long, and it reads no others.
  std::optional<int64_t> reach = 0;

  bool reads_only_its_own() const { return parts == 1 && block == 1; }

  static std::optional<Tail> of(const kernel::Kernel& kernel, Value sums);
};

/// All that a matmul, a convolution, a pooling or an attention does with its sums: its tails, and a
/// plain store if others read them too.
class Epilogue {
 public:
  Epilogue(StepBuilder& b, const kernel::Bundle& bundle);

  int parts() const { return tails_[0].parts; }
  /// What a tile's width must be a multiple of.
  int64_t block() const;
  /// The reach, in multiples of 8, that suits all the tails, if one does.
  std::optional<int64_t> reach() const;
  /// Whether it only stores long rows that are not whole vectors, as a vocabulary's often are.
  bool is_skewed() const;
  /// A tensor laid out like the sums, of which it reads the element beside each, or null.
  Value residual() const;
  /// About how many plain stores it is worth: more with a residual, and more again if skewed.
  int effort() const;
  /// The elements in a vector, and the most vectors that a thread has registers for.
  int vector_width() const;
  int most_items() const;
  /// Whether it loads 8-bit integers, as for a quantised residual.
  bool reads_bytes() const;

  /// The body of a function of `chunk`. Adds what it needs to `parameters`.
  std::string code(Parameters& parameters) const;
  /// The same for vectors of one element.
  std::string code_for_elements(Parameters& parameters) const {
    return code_of_tails(parameters, 1);
  }
  /// The tails as a launch of their own, on sums in memory.
  plan::KernelCall launch_apart(StepBuilder& b) const;

 private:
  std::string code_of_tails(Parameters& parameters, int width) const;

  Value sums_;
  std::vector<Tail> tails_;
  std::vector<Connected> connected_;  // As the bundle has them. The plain store is not among them.
  Parameters of_store_;
};

/// Whether the result of a pair's leader is its sums, each finished where it lies.
bool can_hand_over(const kernel::Bundle& leader);
/// The body of a function of `tile`, a Middle with vectors of `width`, that finishes those sums.
std::string hand_over(StepBuilder& b, const kernel::Bundle& leader, int width,
                      Parameters& parameters);

}  // namespace kiln::cuda
