#include "support/shared_library.h"

#include <dlfcn.h>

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

void* SharedLibrary::symbol(const char* name) const {
  void* address = dlsym(handle_, name);
  if (!address) fail("{} is too old: it lacks {}", path_, name);
  return address;
}

}  // namespace kiln
