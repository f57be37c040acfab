#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <string_view>

namespace kiln {

using Path = std::filesystem::path;

/// A file's bytes, read-only and paged in on demand. Tensors that point into it share it.
class MappedFile {
 public:
  /// Throws InputError with the bare cause: the caller knows what the file was for.
  explicit MappedFile(const Path& path);
  ~MappedFile();
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }

 private:
  void* address_ = nullptr;
  size_t size_ = 0;
};

/// Writes the pieces beside `path` and renames, so that no reader sees half a file.
void write_file(const Path& path, std::initializer_list<std::string_view> pieces);

}  // namespace kiln
