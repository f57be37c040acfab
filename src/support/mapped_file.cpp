#include "support/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <mutex>
#include <set>

#include "support/arithmetic.h"
#include "support/descriptor.h"
#include "support/error.h"
#include "support/hash.h"
#include "support/parallel.h"

namespace kiln {
namespace {

/// Each chunk of a file has a checksum, so that a part can be checked without reading the rest.
constexpr int64_t kChunkBytes = 1 << 21, kChunksPerTask = 8;

int64_t nanoseconds(const timespec& time) { return time.tv_sec * 1'000'000'000 + time.tv_nsec; }

struct Mapping {
  Mapping(const Path& name, std::string_view its_role, const struct stat& status)
      : path(std::filesystem::absolute(name)),
        role(its_role),
        id(status.st_dev, status.st_ino),
        mtime(nanoseconds(status.st_mtim)),
        ctime(nanoseconds(status.st_ctim)) {}
  ~Mapping();
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;

  /// Of the chunks that are `wanted`. The others get empty ones.
  std::vector<std::string> compute_checksums(const std::function<bool(int64_t)>& wanted) const {
    std::vector<std::string> sums(ceil_div(std::ssize(bytes), kChunkBytes));
    parallel_for(std::ssize(sums), kChunksPerTask, [&](int64_t first, int64_t last) {
      for (int64_t i = first; i < last; ++i) {
        if (!wanted(i)) continue;
        report_progress("Checking the file");
        const std::string_view chunk = bytes.substr(i * kChunkBytes, kChunkBytes);
        sums[i] = content_hash(chunk);
        madvise(const_cast<char*>(chunk.data()), chunk.size(), MADV_DONTNEED);
      }
    });
    return sums;
  }

  void check(const std::set<int64_t>& chunks) {
    struct stat now = {};
    const bool is_at_path = stat(path.c_str(), &now) == 0 && FileId(now.st_dev, now.st_ino) == id;
    if (is_at_path && (now.st_size != std::ssize(bytes) || nanoseconds(now.st_mtim) != mtime))
      is_changed = true;
    // A file that was moved or deleted lives on in its mapping, but its times cannot be seen. And a
    // new ctime may mean a harmless chmod, or a write whose mtime was put back.
    const bool is_in_doubt = !is_at_path || nanoseconds(now.st_ctim) != ctime;
    if (!is_changed && (is_in_doubt || !chunks.empty())) {
      const std::vector<std::string> sums =
          compute_checksums([&](int64_t i) { return is_in_doubt || chunks.contains(i); });
      for (size_t i = 0; i < sums.size(); ++i) {
        if (!sums[i].empty() && sums[i] != checksums[i]) is_changed = true;
      }
    }
    if (is_changed)
      fail("{} was written to after it was opened, and is needed again; compile or load it anew",
           path.string());
    if (is_at_path) ctime = nanoseconds(now.st_ctim);
  }

  Path path;
  std::string_view role, bytes;
  FileId id;
  int64_t mtime;
  std::atomic<int64_t> ctime;  ///< When the bytes were last known to be the original ones.
  std::vector<std::string> checksums;
  std::atomic<bool> is_changed = false;
};

/// No thread reads a mapped file while it holds the mutex, so the handler of SIGBUS may take it.
struct Mappings {
  std::mutex mutex;
  std::map<const char*, Mapping*, std::greater<>> by_start;
  struct sigaction displaced_handler = {};

  /// The one that holds these bytes, if any does.
  Mapping* find(std::string_view part) {
    const std::scoped_lock lock(mutex);
    const auto found = by_start.lower_bound(part.data());
    if (found == by_start.end()) return nullptr;
    const char* end = found->first + found->second->bytes.size();
    return part.data() < end && part.data() + part.size() <= end ? found->second : nullptr;
  }
};

/// Never destroyed, as a static program may outlive any other static.
Mappings& mappings() {
  static auto* const all = new Mappings;
  return *all;
}

Mapping::~Mapping() {
  if (bytes.empty()) return;
  const std::scoped_lock lock(mappings().mutex);
  mappings().by_start.erase(bytes.data());
  munmap(const_cast<char*>(bytes.data()), bytes.size());
}

/// Puts zeros in the place of a file that was truncated, so that the read goes on. Any other SIGBUS
/// is handed back to the handler that was there before: a fault recurs when this one returns.
void on_bus_error(int, siginfo_t* info, void*) {
  const bool is_fault = info->si_code > 0;
  Mapping* mapping = is_fault ? mappings().find({static_cast<char*>(info->si_addr), 1}) : nullptr;
  if (mapping) {
    mapping->is_changed = true;
    if (mmap(const_cast<char*>(mapping->bytes.data()), mapping->bytes.size(), PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED)
      return;
  }
  sigaction(SIGBUS, &mappings().displaced_handler, nullptr);
  // That handler may pass the signal on to this one in turn. The process must then end.
  mappings().displaced_handler = {};
  if (!is_fault) std::raise(SIGBUS);
}

}  // namespace

void catch_truncation() {
  struct sigaction own = {}, current = {};
  own.sa_sigaction = on_bus_error;
  own.sa_flags = SA_SIGINFO | SA_ONSTACK;
  const std::scoped_lock lock(mappings().mutex);
  if (mappings().by_start.empty()) return;
  sigaction(SIGBUS, &own, &current);
  if (current.sa_sigaction != on_bus_error) mappings().displaced_handler = current;
}

Bytes map_file(const Path& path, std::string_view role) {
  const InputFile file(path);
  const auto mapping = std::make_shared<Mapping>(path, role, file.status);
  FileGuard::protect(mapping->id, role);
  const size_t size = file.status.st_size;
  if (size == 0) return {};
  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.descriptor.number(), 0);
  if (address == MAP_FAILED) fail("cannot map {}: {}", path.string(), last_error());
  mapping->bytes = {static_cast<const char*>(address), size};
  {
    const std::scoped_lock lock(mappings().mutex);
    mappings().by_start[mapping->bytes.data()] = mapping.get();
  }
  catch_truncation();
  mapping->checksums = mapping->compute_checksums([](int64_t) { return true; });
  return {mapping->bytes, mapping};
}

void require_unchanged(const std::vector<std::string_view>& parts) {
  std::map<Mapping*, std::set<int64_t>> chunks_by_file;
  for (const std::string_view part : parts) {
    Mapping* mapping = mappings().find(part);
    if (!mapping) continue;
    std::set<int64_t>& chunks = chunks_by_file[mapping];
    const int64_t start = part.data() - mapping->bytes.data(), end = start + std::ssize(part);
    for (int64_t i = start / kChunkBytes; i * kChunkBytes < end; ++i) chunks.insert(i);
  }
  if (!chunks_by_file.empty()) catch_truncation();
  for (const auto& [mapping, chunks] : chunks_by_file) mapping->check(chunks);
}

void require_unchanged_files(const std::vector<Bytes>& files) {
  std::set<Mapping*> checked;
  for (const Bytes& file : files) {
    Mapping* mapping = mappings().find(file.view);
    if (mapping && checked.insert(mapping).second) mapping->check({});
  }
}

void protect_mapped_file(const Bytes& file) {
  const Mapping* mapping = mappings().find(file.view);
  if (!mapping) return;
  FileGuard::protect(mapping->id, mapping->role);
  FileGuard::protect(file_id(mapping->path), mapping->role);
}

std::string fingerprint_of(std::string_view bytes) {
  const Mapping* mapping = mappings().find(bytes);
  if (!mapping) return content_hash(bytes);
  const int64_t start = bytes.data() - mapping->bytes.data(), end = start + std::ssize(bytes);
  std::string text = fmt::format("{} {}", start, end);
  for (int64_t i = start / kChunkBytes; i * kChunkBytes < end; ++i) text += mapping->checksums[i];
  return "mapped " + content_hash(text);
}

void release_pages(std::string_view bytes) {
  const Mapping* mapping = mappings().find(bytes);
  if (!mapping) return;
  // A fault maps the neighbours of its page too, up to a huge page of the file's cache.
  const int64_t start = bytes.data() - mapping->bytes.data(), first = start - start % kHugePage;
  const std::string_view pages =
      mapping->bytes.substr(first, round_up(start + std::ssize(bytes), kHugePage) - first);
  madvise(const_cast<char*>(pages.data()), pages.size(), MADV_DONTNEED);
}

std::optional<Bytes> private_copy(std::string_view bytes, const Path& folder) {
  // The system maps as much at a time as was written at a time.
  constexpr size_t kPiece = 1 << 16;
  std::error_code ignored;
  std::filesystem::create_directories(folder, ignored);
  const Descriptor file(open(folder.c_str(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  for (size_t done = 0; done < bytes.size(); done += kPiece) {
    if (!file.write(bytes.substr(done, kPiece))) return std::nullopt;
    if (done / kPiece % 64 == 63) release_pages(bytes.substr(0, done));
  }
  void* address = mmap(nullptr, bytes.size(), PROT_READ, MAP_PRIVATE, file.number(), 0);
  if (address == MAP_FAILED) return std::nullopt;
  madvise(address, bytes.size(), MADV_RANDOM);
  return Bytes{
      {static_cast<const char*>(address), bytes.size()},
      std::shared_ptr<void>(address, [size = bytes.size()](void* start) { munmap(start, size); })};
}

}  // namespace kiln
