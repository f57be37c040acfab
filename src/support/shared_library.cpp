#include "support/shared_library.h"

#include <dlfcn.h>
#include <sys/mman.h>

#include <link.h>
#include <filesystem>

#include "support/error.h"

namespace kiln {

SharedLibrary::SharedLibrary(const std::string& name, const std::vector<std::string>& folders)
    : handle_(dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD)) {
  std::string cause;
  for (const std::string& folder : folders) {
    if (handle_) break;
    handle_ = dlopen((std::filesystem::path(folder) / name).c_str(), RTLD_NOW);
    if (!handle_ && (folder.empty() || cause.empty())) cause = dlerror();
  }
  if (!handle_) fail("{}", cause);
  link_map* map = nullptr;
  path_ = dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : name;
}

SharedLibrary SharedLibrary::another_instance() const {
  // It stays open, as the loader would take a later file of the same number for this library.
  const int file = memfd_create(std::filesystem::path(path_).filename().c_str(), MFD_CLOEXEC);
  const std::string copy = fmt::format("/proc/self/fd/{}", file);
  std::error_code error;
  std::filesystem::copy_file(path_, copy, std::filesystem::copy_options::overwrite_existing, error);
  if (error) fail("cannot copy {}: {}", path_, error.message());
  return SharedLibrary(copy);
}

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) fail("{} is too old: it lacks {}", path_, name);
  return address;
}

}  // namespace kiln
