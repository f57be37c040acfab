#include "program/source.h"

#include "model/container.h"
#include "model/expansion_limit.h"
#include "model/format_diagnostics.h"
#include "model/onnx_reader.h"
#include "program/saved_file.h"
#include "support/error.h"

namespace kiln {
namespace {

void refuse_output_names(const tensorflow::GraphDefOptions& graph_options,
                         const std::string& source) {
  if (!graph_options.outputs.empty())
    reject("{}: outputs can be named only for a TensorFlow graph", source);
}

Bytes map_model(const Path& path) {
  if (path.string().starts_with(kHubScheme)) {
    reject(
        "{}: a name on the hub needs the Python package or its graphkiln command: pip install "
        "'graphkiln[hub]'",
        path.string());
  }
  return within(path.string(), [&] { return map_file(path, FileGuard::kModel); });
}

Source parse_source(const Bytes& file, const Path& path,
                    const tensorflow::GraphDefOptions& graph_options,
                    const onnx::WeightSource& weights) {
  if (tensorflow::is_graph(file.view)) {
    onnx::Model model = tensorflow::translate(file, graph_options, path);
    release_pages(file.view);
    model.originals = {file};
    return {std::make_shared<onnx::Model>(std::move(model))};
  }
  refuse_output_names(graph_options, path);
  const bool is_named_kiln = path.string().ends_with(".kiln");
  if (is_container(file.view) || (is_named_kiln && !file.view.empty()))
    return parse_saved(file, path, /*trusts_kernels=*/is_named_kiln);
  onnx::Model model = onnx::parse_model(file, weights, path);
  model.originals = model.files();
  return {std::make_shared<onnx::Model>(std::move(model))};
}

}  // namespace

Source read_source(const Path& path, const CompileOptions& options,
                   const tensorflow::GraphDefOptions& graph_options) {
  const onnx::ExpansionLimit expansion(options.memory_limit);
  within(path.string(), [&] { refuse_folder(path); });
  const onnx::WeightSource weights = onnx::files_beside(path, options.external_data_folders);
  const Bytes file = map_model(path);
  return while_unchanged({file}, [&] { return parse_source(file, path, graph_options, weights); });
}

Source read_saved(const Path& path, const CompileOptions& options) {
  const onnx::ExpansionLimit expansion(options.memory_limit);
  const Bytes file = map_model(path);
  return while_unchanged({file}, [&] { return parse_saved(file, path, /*trusts_kernels=*/true); });
}

Source source_from_bytes(std::string_view bytes, const CompileOptions& options,
                         const tensorflow::GraphDefOptions& graph_options) {
  const onnx::ExpansionLimit expansion(options.memory_limit);
  if (tensorflow::is_graph(bytes)) {
    return {
        std::make_shared<onnx::Model>(tensorflow::translate({bytes}, graph_options, "the model"))};
  }
  refuse_output_names(graph_options, "the model");
  return {std::make_shared<onnx::Model>(onnx::model_from_bytes(bytes))};
}

}  // namespace kiln
