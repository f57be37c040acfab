#include "cli/loading.h"
#include "program/saved_file.h"

namespace kiln::cli {

ExitStatus compile(const Arguments& arguments) {
  if (arguments.outputs.empty()) {
    const Target target = load_program(arguments).program->options().target;
    Arguments reading = arguments;
    reading.request.set("target", name_of(target));
    reading.optimised = target != Target::Ref;
    return read(reading);
  }
  // A saved program may be saved again in its place. save() refuses if the file is anything else.
  const bool saves_in_place =
      arguments.model.ends_with(".kiln") && file_id(arguments.model) == file_id(arguments.outputs);
  if (!saves_in_place) FileGuard::check(arguments.outputs);
  // The graphs after a branch or a loop are compiled when they first run.
  const bool has_sample = !arguments.input_folder.empty() || !arguments.input_files.empty();
  const Loaded loaded = has_sample || arguments.request.options().exhaustive_tune
                            ? load(arguments)
                            : load_program(arguments);
  if (has_sample) loaded.program->run(loaded.inputs);
  if (saves_in_place) FileGuard::release(arguments.outputs);
  save(*loaded.program, arguments.outputs);
  return kSuccess;
}

}  // namespace kiln::cli
