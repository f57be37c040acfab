#include "import/importer.h"

#include "import/expert_patterns.h"
#include "import/translation.h"
#include "import/unsupported.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln {

bool is_settled(const onnx::ValueInfo& input) {
  return !input.is_optional && (input.kind == onnx::ValueInfo::Sequence ||
                                (input.kind == onnx::ValueInfo::Tensor && input.shape));
}

Work work_of(const onnx::ModelGraph& graph) {
  return {mapped(graph.nodes, [](const onnx::ModelNode& node) { return &node; }),
          names_of(graph.outputs)};
}

Translator::Translator(const onnx::Model& model, IsHost is_host)
    : model_(model), is_host_(is_host), origins_(std::make_shared<std::vector<std::string>>()) {
  require_supported_operators(model, is_host);
  experts_ = std::make_shared<ExpertPatterns>(model);
  for (const onnx::ModelNode* node : all_nodes(model)) {
    origins_->resize(std::max<size_t>(origins_->size(), node->number + 1));
    (*origins_)[node->number] = node->describe();
  }
}

std::variant<Segment, Unknowns> Translator::translate(const Work& work,
                                                      const Signature& signature) const {
  Unknowns unsettled;
  for (const onnx::ValueInfo& input : signature.inputs) {
    if (!is_settled(input)) unsettled.shapes.insert(input.name);
  }
  if (!unsettled.shapes.empty()) return unsettled;

  const Work recognised = experts_->apply(work);
  Graph blank;
  blank.origins = origins_;
  // An input teaches one lesson when it becomes a signed count, and another when it loses its sign.
  const auto lessons = [&symbols = *blank.symbols] {
    return symbols.equations() + 2 * symbols.counts.size() - symbols.signed_counts.size();
  };
  // A late node may equate two sizes, so the walk is repeated until every shape has one spelling.
  for (;;) {
    const size_t before = lessons();
    std::variant<Segment, Unknowns> result;
    try {
      result = walk_nodes(model_, recognised, signature, is_host_, blank.empty_like());
    } catch (const InputError& error) {
      const std::string refusal = error.what() + other_unknown_attributes(model_, error.what());
      if (!blank.symbols->may_blame_broadcast()) throw InputError(refusal);
      return Unknowns{.assumed = blank.symbols, .refusal = refusal};
    }
    if (lessons() > before) continue;
    if (auto* segment = std::get_if<Segment>(&result)) {
      segment->graph.remove_dead_nodes();
      verify(segment->graph);
    }
    return result;
  }
}

}  // namespace kiln
