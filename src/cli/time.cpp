#include "cli/loading.h"
#include "tools/profile.h"

namespace kiln::cli {

ExitStatus time(const Arguments& arguments) {
  const Loaded loaded = load(arguments);
  Rehearsal rehearsal(*loaded.program, loaded.inputs);
  fmt::print("Total time: {:.4f}ms\n",
             rehearsal.time_runs({arguments.iterations, arguments.includes_copies}).mean());
  return kSuccess;
}

}  // namespace kiln::cli
