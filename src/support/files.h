#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kiln {

using Path = std::filesystem::path;

/// Read-only bytes, and whatever keeps them alive.
struct Bytes {
  std::string_view view;
  std::shared_ptr<const void> owner;

  static Bytes of(std::string text);
  Bytes part(size_t offset, size_t length) const { return {view.substr(offset, length), owner}; }
};

/// Paged in on demand. Throws InputError with the bare cause: the caller knows what the file was
/// for.
Bytes map_file(const Path& path);

/// A copy in a mapped file of `folder` that has no name, so that nobody else can change it.
/// Nothing, if no such file can be written.
std::optional<Bytes> private_copy(std::string_view bytes, const Path& folder);

/// If these bytes lie in a mapped file, they stop counting as resident until they are read again.
void release_pages(std::string_view bytes);

/// Throws SystemError if these bytes lie in a mapped file that has been written to since.
void require_unchanged(std::string_view bytes);

/// With its parents. It may exist already.
void create_folder(const Path& folder);

/// Writes the pieces beside `path` and renames, so that no reader sees half a file.
void write_file(const Path& path, const std::vector<std::string_view>& pieces);
/// The same, and the file outlives a loss of power.
void write_file_durably(const Path& path, const std::vector<std::string_view>& pieces);

}  // namespace kiln
