#pragma once

#include "model/model.h"
#include "support/files.h"

namespace graphkiln::onnx {

Model read_model(const Path& path);

}  // namespace graphkiln::onnx
