#pragma once

#include "support/file_guard.h"

/// Models are mapped, not copied, so that their weights take no memory beside the target's own
/// copy. Another process can rewrite or truncate a mapped file at any time. Reading it then never
/// crashes, but may give new bytes or zeros. So whoever has read one calls require_unchanged()
/// afterwards, before anything that was made of it is used.
namespace kiln {

constexpr int64_t kHugePage = 1 << 21;

/// Paged in on demand. Throws InputError with the bare cause: the caller knows what the file was
/// for. `role` is one of FileGuard's.
Bytes map_file(const Path& path, std::string_view role = FileGuard::kInput);

/// Throws SystemError if a mapped file that holds any of `parts` has been written to since it was
/// opened. The file's size and times stand for all of it, and the bytes of `parts` are compared
/// with checksums too, which notices even writes through another mapping.
void require_unchanged(const std::vector<std::string_view>& parts);

/// The same without reading the files, unless they were moved or their times are in doubt.
void require_unchanged_files(const std::vector<Bytes>& files);

/// Makes sure that reading beyond the end of a truncated file raises no SIGBUS, even if another
/// library has set a handler since the file was mapped.
void catch_truncation();

/// Calls `body`, which reads `files`. If one of them has changed, that is the error, whatever
/// `body` has made of it.
template <class Body>
auto while_unchanged(const std::vector<Bytes>& files, const Body& body) {
  catch_truncation();
  std::optional<decltype(body())> result;
  try {
    result.emplace(body());
  } catch (const std::exception&) {
    require_unchanged_files(files);
    throw;
  }
  require_unchanged_files(files);
  return std::move(*result);
}

/// Has this thread's FileGuard protect the mapped file, and any that has taken its name since.
void protect_mapped_file(const Bytes& file);

/// A name that only equal bytes share. For those of a mapped file it follows from the file's
/// checksums, so they are not read.
std::string fingerprint_of(std::string_view bytes);

/// If these bytes lie in a mapped file, they stop counting as resident until they are read again.
void release_pages(std::string_view bytes);

/// A copy in a mapped file of `folder` that has no name, so that nobody else can change it.
/// Nothing, if no such file can be written.
std::optional<Bytes> private_copy(std::string_view bytes, const Path& folder);

}  // namespace kiln
