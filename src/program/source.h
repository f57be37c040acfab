#pragma once

#include "program/input_ranges.h"
#include "program/request.h"
#include "support/blob_store.h"
#include "tensorflow/tensorflow.h"

namespace kiln {

/// Starts the name of a model on Hugging Face's hub. The Python package turns those into files.
constexpr std::string_view kHubScheme = "hf://";

/// All that a program is compiled from.
struct Source {
  std::shared_ptr<const onnx::Model> model;
  NodeNames wide_nodes;  ///< Where float16 is known to overflow, from samples or from earlier runs.

  // These come from a .kiln file.
  std::optional<Request> saved;
  BlobStore::Blobs kernels;
  std::vector<std::string> custom_operators;
  InputRanges input_ranges;  ///< The model's axes have been opened for them.
  bool offload_copy = true;  ///< For graphkiln.migraphx: if not, outputs are parameters too.
};

// Of the options, reading heeds the memory limit and the folders for external data.

/// An ONNX file, a TensorFlow graph or a saved program, told apart by its content. A saved program
/// keeps its machine code only if its name ends in .kiln.
Source read_source(const Path& path, const CompileOptions& options = {},
                   const tensorflow::GraphDefOptions& graph_options = {});
/// A saved program under any name, with its machine code.
Source read_saved(const Path& path, const CompileOptions& options = {});
/// An ONNX model or a TensorFlow graph in memory, which is copied.
Source source_from_bytes(std::string_view bytes, const CompileOptions& options = {},
                         const tensorflow::GraphDefOptions& graph_options = {});

}  // namespace kiln
