#pragma once

#include "model/tensor_proto.h"

namespace kiln::onnx {

/// `source` names the model in messages.
Model parse_model(const Bytes& proto, const WeightSource& weights, const std::string& source);

Model read_model(const Path& path);

/// A model that has no folder, and so no external data.
Model model_from_bytes(std::string_view bytes);

}  // namespace kiln::onnx
