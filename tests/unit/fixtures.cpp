#include "unit/fixtures.h"

#include "program/signature.h"
#include "model/onnx_reader.h"
#include "support/algorithm.h"
#include "tools/test_cases.h"

namespace kiln {
namespace {

Path folder_of(const std::string& name) { return Path(CASES_FOLDER) / "models" / name; }

}  // namespace

std::vector<std::string> model_cases() {
  return mapped(find_cases(folder_of("")),
                [](const Path& path) { return path.filename().string(); });
}

Graph import_case(const std::string& name) {
  const onnx::Model model = onnx::read_model(folder_of(name) / "model.onnx");
  return std::get<Graph>(import_model(model, signature_of(model, {})));
}

Extents sizes_of_case(const std::string& name) {
  const onnx::Model model = onnx::read_model(folder_of(name) / "model.onnx");
  const Signature signature = signature_of(model, {});
  return sizes_of(
      signature, *import_case(name).symbols,
      arrange_inputs(signature, read_inputs(model, folder_of(name) / "test_data_set_0")));
}

cuda::Blueprint lower_graph(const Graph& graph, std::optional<DType> narrow, int capability) {
  return cuda::lower(optimise(graph, {}, narrow), {.capability = capability}, {});
}

std::vector<std::string> step_names(const plan::Plan& plan) {
  return mapped(plan.steps, [](const plan::Step& step) { return step.name; });
}

}  // namespace kiln
