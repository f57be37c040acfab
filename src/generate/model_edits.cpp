#include "generate/model_edits.h"

#include "import/attribute_reader.h"
#include "import/constant_branches.h"
#include "import/importer.h"
#include "model/editor.h"
#include "support/algorithm.h"

namespace kiln::generate {
namespace {

using Renaming = std::function<void(std::string&)>;

void rename_values(onnx::ModelGraph& graph, const Renaming& rename) {
  for (auto* values : {&graph.inputs, &graph.outputs}) {
    for (onnx::ValueInfo& value : *values) rename(value.name);
  }
  for (onnx::ModelNode& node : graph.nodes) {
    for (auto* names : {&node.inputs, &node.outputs}) std::ranges::for_each(*names, rename);
    for (auto& [name, attribute] : node.attributes) {
      auto* body = std::get_if<onnx::Subgraph>(&attribute);
      if (!body) continue;
      const auto renamed = std::make_shared<onnx::ModelGraph>(**body);
      rename_values(*renamed, rename);
      *body = renamed;
    }
  }
}

/// For the operators that are added here, whatever the model's own is.
constexpr int64_t kAddedOpset = 18;

/// The model keeps its files, which its weights point into.
void take_graph(onnx::Model& model, const onnx::Editor& editor) {
  static_cast<onnx::ModelGraph&>(model) = *editor.finish();
}

}  // namespace

std::optional<onnx::Model> with_branch(const onnx::Model& model, const std::string& condition,
                                       bool is_true) {
  const auto is_branch = [&](const onnx::ModelNode& node) {
    return node.op_type == "If" && node.inputs == std::vector{condition};
  };
  if (std::ranges::none_of(model.nodes, is_branch)) return std::nullopt;
  onnx::Model result = model;
  result.nodes.clear();
  for (const onnx::ModelNode& node : model.nodes) {
    result.nodes =
        joined(std::move(result.nodes),
               is_branch(node) ? AttributeReader(node)
                                     .get<onnx::Subgraph>(is_true ? "then_branch" : "else_branch")
                                     ->nodes
                               : std::vector{node});
  }
  std::erase_if(result.inputs,
                [&](const onnx::ValueInfo& input) { return input.name == condition; });
  result.initializers[condition] = Tensor::of<int64_t>(DType::Bool, {1}, {is_true});
  return result;
}

onnx::Model with_embeddings(const onnx::Model& decoder, const onnx::Model& embeddings) {
  const onnx::Names inputs = names_of(embeddings.inputs), outputs = names_of(embeddings.outputs);
  onnx::Editor editor(decoder);
  editor.opset = kAddedOpset;
  std::map<std::string, std::string> fresh_names;
  const auto rename = [&](std::string& name) {
    if (name.empty() || contains(inputs, name)) return;
    if (!fresh_names.contains(name)) fresh_names[name] = editor.fresh_name("embed_tokens/" + name);
    name = fresh_names[name];
  };
  onnx::ModelGraph first = embeddings;
  rename_values(first, rename);
  for (const auto& [own, tensor] : first.initializers) {
    std::string name = own;
    rename(name);
    editor.graph.initializers[name] = tensor;
  }
  editor.graph.nodes = first.nodes;
  editor.graph.inputs = first.inputs;
  for (const onnx::ValueInfo& input : decoder.inputs) {
    if (contains(outputs, input.name)) {
      // The two files may be of different precisions.
      editor.add_node("Cast", {fresh_names.at(input.name)}, {input.name},
                      {{"to", int64_t{onnx_code(input.dtype)}}});
    } else if (!contains(inputs, input.name)) {
      editor.graph.inputs.push_back(input);
    }
  }
  editor.graph.nodes = joined(std::move(editor.graph.nodes), decoder.nodes);

  onnx::Model result = decoder;
  take_graph(result, editor);
  for (const Bytes& file : embeddings.files())
    result.weight_files[fmt::format("{} {}", embeddings.source, result.weight_files.size())] = file;
  return result;
}

void pad_on_the_left(onnx::Model& model) {
  for (onnx::ModelNode& node : model.nodes) {
    if (node.domain != "com.microsoft" || node.op_type != "GroupQueryAttention") continue;
    node.attributes[std::string(kPaddedOnTheLeft)] = int64_t{1};
  }
}

void keep_last_logits(onnx::Model& model) {
  const auto input = std::ranges::find_if(model.inputs, [](const onnx::ValueInfo& x) {
    return x.name == "num_logits_to_keep" || x.name == "logits_to_keep";
  });
  if (input == model.inputs.end()) return;
  const Extents shape(input->shape ? input->shape->size() : 0, 1);
  model.initializers[input->name] = Tensor::of<int64_t>(input->dtype, shape, {1});
  model.inputs.erase(input);
}

std::optional<TableSwitch> expose_table_switch(onnx::Model& model) {
  const auto tables_of = [&](const onnx::ModelNode& node) {
    AttributeReader attributes(node);
    return node.op_type == "If" && node.inputs.size() == 1
               ? tables_in_branches(attributes, model.initializers)
               : std::vector<TableChoice>();
  };
  const auto first = std::ranges::find_if(
      model.nodes, [&](const onnx::ModelNode& node) { return !tables_of(node).empty(); });
  if (first == model.nodes.end()) return std::nullopt;

  const std::string input(TableSwitch::kInput);
  TableSwitch found;
  onnx::Editor editor(model);
  editor.opset = kAddedOpset;
  for (const onnx::ModelNode& node : model.nodes) {
    const auto choices =
        node.inputs == first->inputs ? tables_of(node) : std::vector<TableChoice>();
    if (choices.empty()) editor.graph.nodes.push_back(node);
    for (size_t i = 0; i < std::min(choices.size(), node.outputs.size()); ++i) {
      const auto& [if_true, if_false] = choices[i];
      const int64_t rows = std::max(if_true.shape()[0], if_false.shape()[0]);
      const auto padded = [&](const Tensor& table, int64_t& shortest) {
        shortest = std::min(shortest, table.shape()[0]);
        const Tensor pads =
            Tensor::of<int64_t>(DType::I64, {4}, {0, 0, rows - table.shape()[0], 0});
        return editor.add("Pad", {editor.constant("table", table), editor.constant("pads", pads)},
                          "padded table");
      };
      editor.add_node(
          "Where",
          {input, padded(if_true, found.rows_if_true), padded(if_false, found.rows_if_false)},
          {node.outputs[i]});
    }
  }
  editor.graph.inputs.push_back(
      {input, onnx::ValueInfo::Tensor, false, DType::Bool, std::vector<onnx::Axis>()});
  editor.graph.outputs.push_back({first->inputs[0]});
  take_graph(model, editor);
  return found;
}

}  // namespace kiln::generate
