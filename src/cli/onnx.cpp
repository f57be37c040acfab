#include "cli/arguments.h"
#include "program/host_operators.h"

namespace kiln::cli {

ExitStatus list_onnx(const Arguments& arguments) {
  for (const auto& [name, first_opset, last_opset, limits] : supported_operators()) {
    arguments.detailed ? fmt::print("{}\t{}\t{}\t{}\n", name, first_opset, last_opset, limits)
                       : fmt::print("{}\n", name);
  }
  return kSuccess;
}

}  // namespace kiln::cli
