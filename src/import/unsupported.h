#pragma once

#include "import/importer.h"

/// Messages that name all that is unsupported in a model at once.
namespace kiln {

/// Refuses a model with operators that are not supported, and names its unknown attributes too.
void require_supported_operators(const onnx::Model& model, Translator::IsHost is_host);

/// Lines to put after the `refusal` of one node, for the unknown attributes that it does not name.
/// Empty if there are none.
std::string other_unknown_attributes(const onnx::Model& model, std::string_view refusal);

}  // namespace kiln
