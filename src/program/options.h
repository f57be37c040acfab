#pragma once

#include <map>

#include "passes/pipeline.h"
#include "support/budget.h"
#include "support/files.h"

namespace kiln {

enum class Target : uint8_t { Ref, Gpu, Cpu };

enum class Precision : uint8_t {
  AsWritten,
  Tf32,
  Fp16,
  Bf16,
  Double,  ///< For checking: every float but the inputs, outputs included, is float64.
};

/// What an output holds at a position that the attention mask marks as padding.
enum class PaddedOutputs : uint8_t { Exact, Zeros };

std::string_view name_of(Target target);
std::string_view name_of(Precision precision);
std::string_view name_of(PaddedOutputs padded_outputs);
// These refuse an unknown name, listing the known ones.
Target target_named(std::string_view name);
Precision precision_named(std::string_view name);
PaddedOutputs padded_outputs_named(std::string_view name);

/// How a model is read, compiled and run.
struct CompileOptions {
  // Users set these by name. Each has an entry in option_table.cpp.
  Target target = Target::Ref;
  Precision precision = Precision::AsWritten;
  PassSet passes;
  std::map<std::string, int64_t> fixed_dims;  ///< By label.
  int device = 0;                             ///< Among the visible GPUs.
  std::optional<int64_t> memory_limit;        ///< In bytes.
  int threads = 0;                            ///< Of the cpu target. Zero for all the usable cores.
  std::string matmul;  ///< The GPU's GEMM kernel, or empty for whichever is fastest.
  bool exhaustive_tune = false;
  PaddedOutputs padded_outputs = PaddedOutputs::Exact;
  bool batch_invariant = false;  ///< Whether a row must have the same bits in any batch.
  bool check_overflow = true;    ///< Whether runs look for overflow in what Fp16 has narrowed.
  /// For the random operators that have none. Without it, each run is seeded from entropy. The
  /// default suits the tools that compare two programs, which need equal draws.
  std::optional<uint64_t> seed = 0;
  std::optional<double> timeout;            ///< The compilation's deadline, in seconds.
  std::vector<Path> external_data_folders;  ///< See onnx::files_beside().

  // Only Graphkiln itself sets these.
  std::optional<Budget> shared_budget;  ///< Of another program, whose limit covers this one too.
  NodeNames wide_nodes;                 ///< Those that Fp16 leaves in float32, with their readers.
  /// Whether Fp16 runs stay in float32, only to find the wide nodes that their inputs call for.
  bool calibrates = false;
};

}  // namespace kiln
