#include "cli/loading.h"

namespace kiln::cli {

ExitStatus params(const Arguments& arguments) {
  const Source source = source_as_written(arguments);
  const Signature signature =
      signature_of(*source.model, options_for(source, request_of(arguments)));
  for (const onnx::ValueInfo& input : signature.inputs)
    fmt::print("{}: {}\n", input.name, input.describe());
  return kSuccess;
}

}  // namespace kiln::cli
