#pragma once

#include <map>

#include "support/files.h"

/// The outer form of a .kiln file: named sections under checksums. See docs/file-format.md.
namespace kiln {

using Sections = std::map<std::string, Bytes>;

/// Whether a file begins as a container does, or is the beginning of one.
bool is_container(std::string_view file);

/// The sections point into `file`. Refuses one that was cut or altered, or is of a newer format.
Sections read_container(const Bytes& file);

void write_container(const Path& path, const Sections& sections);

}  // namespace kiln
