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

/// One file, with its weights. Refuses a model too large for that. It takes on the description and
/// the metadata of `ancestor`, a ModelProto.
Bytes model_bytes(const Graph& normal, std::string_view ancestor = {});
void write_model(const Path& path, const Graph& normal);

}  // namespace kiln::onnx
