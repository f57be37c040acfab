#pragma once

#include "graphkiln/metadata.hpp"
#include "model/model.h"

namespace kiln::onnx {

using graphkiln::Metadata;

/// Read from the model's file. A model that was made in memory has none.
Metadata metadata_of(const Model& model);

}  // namespace kiln::onnx
