#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <map>
#include <mutex>

#include "support/error.h"

namespace kiln {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

struct Descriptor {
  int number;
  ~Descriptor() {
    if (number >= 0) close(number);
  }
};

struct Mapping {
  const char* end;
  Path path;
  struct stat status;
};

/// By their starts.
struct Mappings {
  std::mutex mutex;
  std::map<const char*, Mapping, std::greater<>> all;

  /// The one that holds these bytes, if any does.
  auto find(std::string_view bytes) {
    const auto found = all.lower_bound(bytes.data());
    return found == all.end() || bytes.data() + bytes.size() > found->second.end ? all.end()
                                                                                 : found;
  }
};

/// Never destroyed, as a static program may outlive any other static.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

bool write_all(int file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  return true;
}

void write_and_rename(const Path& path, const std::vector<std::string_view>& pieces, bool syncs) {
  static std::atomic<int> serial;
  const std::string draft = fmt::format("{}.{}-{}.part", path.string(), getpid(), serial++);
  const Descriptor file{open(draft.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666)};
  bool written = file.number >= 0;
  for (const std::string_view piece : pieces) written = written && write_all(file.number, piece);
  written = written && (!syncs || fsync(file.number) == 0);
  if (written && std::rename(draft.c_str(), path.c_str()) == 0) return;
  const std::string cause = last_error();
  unlink(draft.c_str());
  fail("cannot write {}: {}", path.string(), cause);
}

}  // namespace

Bytes Bytes::of(std::string text) {
  const auto owner = std::make_shared<std::string>(std::move(text));
  return {*owner, owner};
}

Bytes map_file(const Path& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const Descriptor file{open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)};
  struct stat status = {};
  if (file.number < 0 || fstat(file.number, &status) != 0) reject("{}", last_error());
  if (S_ISDIR(status.st_mode)) reject("it is a folder, not a file");
  if (!S_ISREG(status.st_mode)) reject("it is not a regular file");
  const size_t size = status.st_size;
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.number, 0);
  if (address == MAP_FAILED) fail("cannot map {}: {}", path.string(), last_error());
  const std::string_view view(static_cast<const char*>(address), size);
  const std::shared_ptr<void> owner(address, [view](void* start) {
    const std::scoped_lock lock(mappings().mutex);
    mappings().all.erase(view.data());
    munmap(start, view.size());
  });
  const std::scoped_lock lock(mappings().mutex);
  mappings().all[view.data()] = {view.data() + size, std::filesystem::absolute(path), status};
  return {view, owner};
}

std::optional<Bytes> private_copy(std::string_view bytes, const Path& folder) {
  // The system maps as much at a time as was written at a time.
  constexpr size_t kPiece = 1 << 16;
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const Descriptor file{open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600)};
  for (size_t done = 0; done < bytes.size(); done += kPiece) {
    if (file.number < 0 || !write_all(file.number, bytes.substr(done, kPiece))) return std::nullopt;
    if (done / kPiece % 64 == 63) release_pages(bytes.substr(0, done));
  }
  void* address = mmap(nullptr, bytes.size(), PROT_READ, MAP_PRIVATE, file.number, 0);
  if (address == MAP_FAILED) return std::nullopt;
  madvise(address, bytes.size(), MADV_RANDOM);
  return Bytes{
      {static_cast<const char*>(address), bytes.size()},
      std::shared_ptr<void>(address, [size = bytes.size()](void* start) { munmap(start, size); })};
}

void release_pages(std::string_view bytes) {
  const std::scoped_lock lock(mappings().mutex);
  const auto mapping = mappings().find(bytes);
  if (mapping == mappings().all.end()) return;
  const size_t lead = (bytes.data() - mapping->first) % getpagesize();
  madvise(const_cast<char*>(bytes.data() - lead), lead + bytes.size(), MADV_DONTNEED);
}

// A file that was replaced by another lives on in its mapping.
void require_unchanged(std::string_view bytes) {
  const std::scoped_lock lock(mappings().mutex);
  const auto mapping = mappings().find(bytes);
  struct stat now = {};
  if (mapping == mappings().all.end() || stat(mapping->second.path.c_str(), &now) != 0) return;
  const struct stat& then = mapping->second.status;
  if (now.st_dev == then.st_dev && now.st_ino == then.st_ino &&
      (now.st_size != then.st_size || now.st_mtim.tv_sec != then.st_mtim.tv_sec ||
       now.st_mtim.tv_nsec != then.st_mtim.tv_nsec))
    fail("{} was written to after it was opened, and is needed again; compile or load it anew",
         mapping->second.path.string());
}

void create_folder(const Path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) fail("cannot create {}: {}", folder.string(), error.message());
}

void write_file(const Path& path, const std::vector<std::string_view>& pieces) {
  write_and_rename(path, pieces, false);
}

void write_file_durably(const Path& path, const std::vector<std::string_view>& pieces) {
  write_and_rename(path, pieces, true);
}

}  // namespace kiln
