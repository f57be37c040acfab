#include "import/importer.h"

#include <unordered_map>

#include "import/registry.h"
#include "ir/fold.h"
#include "support/algorithm.h"
#include "support/text.h"

namespace kiln {
namespace {

int64_t opset_of(const onnx::Model& model, const onnx::Node& node) {
  const auto found = model.opsets.find(node.domain);
  return found == model.opsets.end() ? 0 : found->second;
}

const Importer* importer_of(const onnx::Model& model, const onnx::Node& node) {
  const auto domain = known_domains().find(node.domain);
  return domain == known_domains().end() ? nullptr
                                         : domain->second.find(node.op_type, opset_of(model, node));
}

/// One walk over a model's nodes, which appends their meaning to a graph.
class Translation {
 public:
  Translation(const onnx::Model& model, const Signature& signature, Graph& graph)
      : model_(model), signature_(signature), graph_(graph), builder_(graph) {}

  std::optional<Unknowns> run() {
    for (const onnx::Input& input : signature_.inputs) {
      if (!input.shape) return Unknowns{.shapes = {input.name}};
      add_input(input);
    }
    graph_.symbols->open_axes = static_cast<int>(symbol_owners_.size());
    for (int index = 0; index < std::ssize(model_.nodes); ++index) {
      const onnx::Node& node = model_.nodes[index];
      try {
        within(node.describe(), [&] { add_node(node, index); });
      } catch (const UnknownValue& unknown) {
        return within(node.describe(), [&] { return sources_of(unknown.value); });
      }
    }
    graph_.outputs =
        mapped(model_.outputs, [&](const std::string& name) { return value_of(name); });
    return std::nullopt;
  }

 private:
  void add_input(const onnx::Input& input) {
    const Shape shape = mapped(*input.shape, [&](const onnx::Axis& axis) {
      if (axis.size) return Dim(*axis.size);
      symbol_owners_.push_back(input.name);
      return Dim::size(static_cast<int>(symbol_owners_.size()) - 1);
    });
    values_[input.name] = builder_.add(op::Input{input.name}, {}, {input.dtype, shape});
    if (const auto fixed = signature_.values.find(input.name); fixed != signature_.values.end()) {
      values_[input.name] = builder_.constant(fixed->second);
    }
  }

  void add_node(const onnx::Node& node, int index) {
    const auto operand = [&](const std::string& name) {
      return name.empty() ? nullptr : value_of(name);
    };
    const Values inputs = mapped(node.inputs, operand);
    NodeContext context(graph_, node, inputs, opset_of(model_, node));
    context.origins = {index};
    Values results;
    try {
      results = (*importer_of(model_, node))(context).values;
    } catch (const InputError& error) {
      const auto describe = [](Value input) { return input ? input->type.to_string() : "none"; };
      reject("{} (its inputs are {})", error.what(),
             inputs.empty() ? "none" : join(mapped(inputs, describe)));
    }
    context.reject_leftovers();
    for (size_t i = 0; i < node.outputs.size(); ++i) {
      if (i < results.size() && results[i]) values_[node.outputs[i]] = results[i];
    }
  }

  Value value_of(const std::string& name) {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    const auto initializer = model_.initializers.find(name);
    if (initializer != model_.initializers.end())
      return values_[name] = builder_.constant(initializer->second);
    for (const onnx::Node& node : model_.nodes) {
      if (contains(node.outputs, name))
        reject("the output '{}' of {} is not supported", name, node.describe());
    }
    reject("nothing defines the value '{}'", name);
  }

  /// The inputs that would make `value` a constant.
  Unknowns sources_of(Value value) const {
    const Symbols& symbols = *graph_.symbols;
    Unknowns unknowns;
    std::vector<bool> needed(graph_.size());
    needed[value->id] = true;
    bool is_foldable = true;
    for (int id = value->id; id >= 0; --id) {
      if (!needed[id]) continue;
      const Value node = graph_.nodes()[id];
      for (const Value operand : node->inputs) needed[operand->id] = true;
      if (const auto* input = node->as<op::Input>()) unknowns.values.insert(input->name);
      const auto* sizes = node->as<op::Sizes>();
      for (const Dim& dim : sizes ? sizes->values : node->shape()) {
        for (int symbol = 0; symbol < std::ssize(symbol_owners_); ++symbol) {
          if (dim.mentions(Dim::size(symbol))) unknowns.shapes.insert(symbol_owners_[symbol]);
        }
        for (int i = 0; i < std::ssize(symbols.counts); ++i) {
          if (dim.mentions(Dim::size(symbols.open_axes + i)))
            unknowns.values.insert(symbols.counts[i]);
        }
      }
      is_foldable &= node->type.count().constant().value_or(0) <= kMostFoldedElements;
    }
    if (!is_foldable || (unknowns.shapes.empty() && unknowns.values.empty())) {
      reject("a shape or axis that is computed from the data of large tensors is not supported");
    }
    return unknowns;
  }

  const onnx::Model& model_;
  const Signature& signature_;
  Graph& graph_;
  Builder builder_;
  std::unordered_map<std::string, Value> values_;
  std::vector<std::string> symbol_owners_;
};

}  // namespace

void require_supported_operators(const onnx::Model& model) {
  std::map<std::string, std::string> missing;
  for (const onnx::Node& node : model.nodes) {
    if (importer_of(model, node)) continue;
    const int64_t opset = opset_of(model, node);
    std::string version =
        opset == 0 ? "which the model does not import" : fmt::format("opset {}", opset);
    const auto domain = known_domains().find(node.domain);
    if (domain != known_domains().end() && opset > domain->second.newest_opset()) {
      version += fmt::format("; the newest supported is {}", domain->second.newest_opset());
    }
    const std::string_view domain_name =
        node.domain.empty() ? "ai.onnx" : std::string_view(node.domain);
    missing.try_emplace(fmt::format("{} (domain {}, {})", node.op_type, domain_name, version),
                        node.describe());
  }
  if (missing.empty()) return;
  std::string lines;
  for (const auto& [name, user] : missing) lines += fmt::format("\n  {}, used by {}", name, user);
  reject("unsupported operators:{}", lines);
}

std::variant<Graph, Unknowns> import_model(const onnx::Model& model, const Signature& signature) {
  require_supported_operators(model);
  Graph graph;
  *graph.origins = mapped(model.nodes, [](const onnx::Node& node) { return node.describe(); });
  // A late node may equate two sizes, so the walk is repeated until every shape has one spelling.
  for (;; graph = graph.empty_like()) {
    const size_t equations = graph.symbols->equations();
    const auto unknowns = Translation(model, signature, graph).run();
    if (graph.symbols->equations() > equations) continue;
    if (unknowns) return *unknowns;
    graph.remove_dead_nodes();
    verify(graph);
    return graph;
  }
}

std::vector<std::string> supported_operators() {
  std::vector<std::string> names;
  for (const auto& [name, domain] : known_domains()) {
    const std::string prefix = name.empty() ? "" : name + ".";
    for (const std::string& op_type : domain.names()) names.push_back(prefix + op_type);
  }
  return names;
}

}  // namespace kiln
