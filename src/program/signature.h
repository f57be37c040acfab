#pragma once

#include "import/importer.h"

namespace kiln {

/// The model's inputs, with the axes that have these labels fixed.
Signature signature_of(const onnx::Model& model, const std::map<std::string, int64_t>& fixed_dims);

/// Refuses a name that no input has, or a label that no open axis has, listing those that exist.
const onnx::Input& input_named(const std::vector<onnx::Input>& inputs, const std::string& name);
void require_label(const std::vector<onnx::Input>& inputs, const std::string& label);

void require_shape(const onnx::Input& input, const Extents& shape);

/// The given tensors in the signature's order and types. Refuses any that do not fit.
std::vector<Tensor> arrange_inputs(const Signature& signature, const NamedTensors& given);

/// The value of each size symbol.
Extents sizes_of(const Signature& signature, const Symbols& symbols,
                 const std::vector<Tensor>& inputs);

// These narrow a signature to what `inputs` have in certain places.
Signature fix_unknowns(Signature signature, const Unknowns& unknowns,
                       const std::vector<Tensor>& inputs);
Signature fix_symbols(Signature signature, const Symbols& symbols, const Shape& dims,
                      const std::vector<Tensor>& inputs);

/// Equal only for equal signatures.
std::string key_of(const Signature& signature);

}  // namespace kiln
