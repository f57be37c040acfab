#pragma once

#include "model/model.h"

namespace kiln::onnx {

/// A graph as the standard wants it, and what its file must state.
struct StandardModel {
  /// From a graph in normal form. Refuses attributes that were not kept when it was read.
  explicit StandardModel(const Graph& normal);

  Graph graph;
  std::map<std::string, int64_t> opsets;
  int ir_version;
};

/// The same graph with its bytes, as if it had been read from a file. It takes on the description
/// and the metadata of `ancestor`, a ModelProto.
Model as_stored(const Graph& normal, const std::string& source, std::string_view ancestor = {});

/// Weights that are too much for one file go to weights_file_of(path).
void write_model(const Path& path, const Graph& normal, std::string_view ancestor = {});
Path weights_file_of(const Path& model);

}  // namespace kiln::onnx
