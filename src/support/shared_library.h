#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

/// Declares a member that points to the function `name` of the member `library`.
#define LIBRARY_FUNCTION(name, ...) \
  std::add_pointer_t<__VA_ARGS__> name = library.function<__VA_ARGS__>(#name)

namespace kiln {

/// A library opened at run time. It stays loaded: NVIDIA's do not survive being closed.
class SharedLibrary {
 public:
  /// Takes a copy that is loaded already, or else tries each folder. An empty one stands for the
  /// loader's own search. Throws SystemError if all fail.
  explicit SharedLibrary(const std::string& name, const std::vector<std::string>& folders = {""});

  /// Loads the library again, with variables and locks of its own. The loader shares a file that it
  /// knows, so this takes a copy of the file in memory. Throws SystemError.
  SharedLibrary another_instance() const;

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(symbol(name));
  }

  const std::string& path() const { return path_; }

 private:
  void* symbol(const char* name) const;

  void* handle_;
  std::string path_;
};

}  // namespace kiln
