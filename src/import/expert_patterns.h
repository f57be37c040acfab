#pragma once

#include "import/importer.h"

namespace kiln {

/// The domain of the nodes that ExpertPatterns makes, and their operators. No file has them.
constexpr std::string_view kExpertsDomain = "recognised experts";
/// (chosen [M, S]) gives [2, M S]: the slot and the token of every choice, token by token.
constexpr const char* kAllChoices = "AllChoices";
/// (a row for each of those choices, chosen, each expert's weights [K, N]...)
constexpr const char* kMatMulByChoice = "MatMulByChoice";
/// (rows that are sorted by expert, where each expert's rows end, each expert's weights...)
constexpr const char* kMatMulByEnds = "MatMulByEnds";
/// (every expert's results [E, ..., H], their shares [E, ..., 1], chosen, the shares of those
/// [M, S], zeros [M, E]) gives the weighted sum over the experts. The other shares are those zeros.
constexpr const char* kSumOfChosen = "SumOfChosen";

/// Finds the mixtures of experts that exporters spell out, and offers nodes that run them as
/// grouped matmuls. As written, they wait for the host in each layer, or run every expert on every
/// token. Only the last node of a pattern is replaced, so all other values keep their meaning.
class ExpertPatterns {
 public:
  explicit ExpertPatterns(const onnx::Model& model);

  /// `work` with those replacements, and without the nodes that they leave unused. This object must
  /// outlive it.
  Work apply(const Work& work) const;

 private:
  std::map<const onnx::ModelNode*, std::vector<onnx::ModelNode>> replacements_;
};

}  // namespace kiln
