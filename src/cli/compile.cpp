#include "cli/loading.h"
#include "support/error.h"

namespace kiln::cli {

ExitStatus compile(const Arguments& arguments) {
  std::error_code ignored;
  if (std::filesystem::equivalent(arguments.model, arguments.outputs, ignored) &&
      Path(arguments.model).extension() != ".kiln")
    reject("{}: the saved program would replace its own model", arguments.outputs);
  // The graphs after a branch or a loop are compiled when they first run.
  const bool has_sample = !arguments.input_folder.empty() || !arguments.input_files.empty();
  const Loaded loaded =
      has_sample || arguments.exhaustive_tune ? load(arguments) : load_program(arguments);
  if (has_sample) loaded.program->run(loaded.inputs);
  save(*loaded.program, arguments.outputs);
  return kSuccess;
}

}  // namespace kiln::cli
