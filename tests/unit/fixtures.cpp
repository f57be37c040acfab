#include "unit/fixtures.h"

#include "model/onnx_reader.h"
#include "padding/remove_padding.h"
#include "padding/zeros.h"
#include "program/signature.h"
#include "support/algorithm.h"
#include "targets/ref/interpreter.h"
#include "tools/test_cases.h"

namespace kiln {

Path folder_of_case(const std::string& name) { return Path(CASES_FOLDER) / "models" / name; }

std::vector<std::string> model_cases() {
  return mapped(find_cases(folder_of_case("")),
                [](const Path& path) { return path.filename().string(); });
}

std::vector<std::string> transformer_cases() {
  std::vector<std::string> names = model_cases();
  std::erase_if(names, [](const std::string& name) {
    return !contains(std::array{"bert", "gpt2", "llama", "whisper"},
                     name.substr(0, name.find('_')));
  });
  return names;
}

Graph import_case(const std::string& name) {
  const onnx::Model model = onnx::read_model(folder_of_case(name) / "model.onnx");
  return std::get<Segment>(import_model(model, signature_of(model, {}))).graph;
}

Graph pack_case(const std::string& name, std::optional<DType> narrow) {
  const Graph imported = import_case(name);
  const std::vector<int> outputs = sequence(0, static_cast<int>(imported.outputs.size()));
  const Graph zeroed = padding::zero_padded_outputs(imported, outputs).value();
  return padding::remove_padding(optimise(zeroed, {}, narrow), {}, false).graph.value();
}

Extents sizes_of_case(const std::string& name) {
  const onnx::Model model = onnx::read_model(folder_of_case(name) / "model.onnx");
  const Signature signature = signature_of(model, {});
  const auto backend = ref::make_backend();
  const auto session = backend->open({});
  return sizes_of(signature, *import_case(name).symbols,
                  {read_inputs(model, folder_of_case(name) / "test_data_set_0"), *session});
}

cuda::Blueprint lower_graph(const Graph& graph, std::optional<DType> narrow, int capability) {
  return cuda::lower(optimise(graph, {}, narrow), {.capability = capability}, {});
}

std::vector<std::string> step_names(const plan::Plan& plan) {
  return mapped(plan.steps, [](const plan::Step& step) { return step.name; });
}

}  // namespace kiln
