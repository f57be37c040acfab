#pragma once

#include "model/model.h"
#include "support/files.h"

namespace kiln::onnx {

Model read_model(const Path& path);

}  // namespace kiln::onnx
