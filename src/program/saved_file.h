#pragma once

#include "program/program.h"
#include "program/source.h"

/// What the sections of a .kiln file hold. See docs/file-format.md, and model/container.h for the
/// outer form.
namespace kiln {

/// Without `trusts_kernels`, the machine code is left out.
Source parse_saved(const Bytes& file, const Path& path, bool trusts_kernels);

/// Saves the model and kernels of `source`, with those of `options` that files keep. The file names
/// `target`, and not that of the options. Refuses to replace the model's own files, unless that is
/// a .kiln file.
void write_saved(const Source& source, const CompileOptions& options, std::optional<Target> target,
                 const Path& path);

/// The same, with the kernels and the wide nodes that the program has by now.
void save(const Program& program, const Path& path, bool offload_copy = true);

}  // namespace kiln
