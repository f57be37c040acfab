#include "program/signature.h"
#include "cli/loading.h"
#include "model/onnx_reader.h"

namespace kiln::cli {

ExitStatus params(const Arguments& arguments) {
  const Signature signature =
      signature_of(onnx::read_model(arguments.model), compile_options(arguments).fixed_dims);
  for (const onnx::Input& input : signature.inputs)
    fmt::print("{}: {}\n", input.name, input.describe());
  return kSuccess;
}

}  // namespace kiln::cli
