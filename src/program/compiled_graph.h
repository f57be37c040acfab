#pragma once

#include "program/options.h"
#include "targets/backend.h"

namespace kiln {

/// A graph that a backend has compiled, without its padding where that can go. See docs/padding.md.
///
/// The padded form is kept too if some runs need it: those too small to gain, and those whose
/// scores are too large for a lesser mask. The two share their weights. Threads may share it.
class CompiledGraph {
 public:
  using Compile = std::function<std::shared_ptr<const Executable>(const Graph&)>;

  /// What remarks() says of padding that is removed.
  static constexpr std::string_view kRemoved = "removed";

  /// `prepared` is what `options` make of a graph.
  CompiledGraph(const Graph& prepared, const CompileOptions& options, const PackingRule& rule,
                const Compile& compile);

  /// As Session::run. It waits for the work only if a lesser mask has to be checked.
  void run(Session& session, SizeValues sizes, const std::vector<Tensor>& inputs,
           const std::vector<Tensor>& outputs) const;

  /// For each padding mask, whether its padding is removed, and if not, why.
  const std::vector<std::string>& remarks() const { return remarks_; }

 private:
  bool is_large(SizeValues sizes) const;

  std::shared_ptr<const Executable> padded_, packed_;
  int checks_ = 0;
  std::vector<Dim> products_;  // The multiplications of each GEMM.
  double least_flops_ = 0;
  std::vector<std::string> remarks_;
};

}  // namespace kiln
