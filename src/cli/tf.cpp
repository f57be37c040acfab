#include "cli/arguments.h"
#include "support/text.h"
#include "tensorflow/tensorflow.h"

namespace kiln::cli {

ExitStatus list_tensorflow(const Arguments&) {
  fmt::print("{}\n", join(tensorflow::operator_names(), "\n"));
  return kSuccess;
}

}  // namespace kiln::cli
