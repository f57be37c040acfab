// What libFuzzer calls. GRAPHKILN_FUZZER names the fuzzer.

#include <fmt/format.h>

#include <cstdint>
#include <cstdlib>
#include <new>

#include "fuzz/fuzzers.h"

#if FMT_VERSION < 100000
// Clang 18 and later give this another name than the installed library has for it.
template void fmt::detail::vformat_to<char>(buffer<char>&, string_view, format_args, locale_ref);
#endif

// A large allocation fails, as it would on a small machine. The sanitizer's own new would abort.
void* operator new(size_t bytes) {
  void* data = std::malloc(bytes);
  return data ? data : throw std::bad_alloc();
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t) noexcept { std::free(data); }

extern "C" const char* __asan_default_options() {
  return "allocator_may_return_null=1:max_allocation_size_mb=32:alloc_dealloc_mismatch=0";
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  kiln::fuzz(std::getenv("GRAPHKILN_FUZZER"), {reinterpret_cast<const char*>(data), size});
  return 0;
}
