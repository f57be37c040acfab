#include "cli/arguments.h"
#include "import/importer.h"

namespace kiln::cli {

ExitStatus list_onnx(const Arguments&) {
  for (const std::string& name : supported_operators()) fmt::print("{}\n", name);
  return kSuccess;
}

}  // namespace kiln::cli
