#include "cli/loading.h"
#include "tools/profile.h"

namespace kiln::cli {

ExitStatus time(const Arguments& arguments) {
  const Loaded loaded = load(arguments);
  const Program::Staged staged = loaded.program->stage(loaded.inputs);
  staged.run->execute();
  fmt::print("Total time: {:.4f}ms\n",
             time_runs(staged, {arguments.iterations, arguments.includes_copies}).mean());
  return kSuccess;
}

}  // namespace kiln::cli
