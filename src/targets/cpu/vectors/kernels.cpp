// Highway includes this file again for each instruction set, with a namespace for each.

#include "targets/cpu/vectors/kernels.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>
#include <vector>

#include "support/algorithm.h"
#include "support/error.h"
#include "support/narrow_float.h"
#include "support/text.h"

// Its assertions would need its library.
#define HWY_IS_DEBUG_BUILD 0
#ifdef __x86_64__
#define HWY_COMPILE_ALL_ATTAINABLE
#define HWY_BASELINE_TARGETS HWY_SSE2
#define HWY_DISABLED_TARGETS ~(HWY_AVX3 | HWY_AVX2 | HWY_SSE2)
#else
#define HWY_COMPILE_ONLY_STATIC
#define HWY_DISABLED_TARGETS HWY_ALL_SVE
#endif
#define HWY_TARGET_INCLUDE "targets/cpu/vectors/kernels.cpp"
#include <hwy/foreach_target.h>
// It must come first.
#include <hwy/cache_control.h>
#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace kiln::cpu::HWY_NAMESPACE {
namespace {

namespace hn = hwy::HWY_NAMESPACE;

// clang-format off
#include "targets/cpu/vectors/math-inl.h"
#include "targets/cpu/vectors/grids-inl.h"
#include "targets/cpu/vectors/indices-inl.h"
#include "targets/cpu/vectors/products-inl.h"
#include "targets/cpu/vectors/chains-inl.h"
#include "targets/cpu/vectors/windows-inl.h"
#include "targets/cpu/vectors/int8-inl.h"
#include "targets/cpu/vectors/amx-inl.h"
#include "targets/cpu/vectors/packed-inl.h"
#include "targets/cpu/vectors/softmax-inl.h"
#include "targets/cpu/vectors/linear_attention-inl.h"
#include "targets/cpu/vectors/winograd-inl.h"
// clang-format on
#undef EACH

template <bool HasVnni = false, bool HasBf16 = false>
constexpr VectorKernels kernels_named(std::string_view name) {
  return {name,
          kLanes,
          kLanes * kPanelVectors,
          function_for,
          silu,
          run_chain,
          index_function_for,
          copy_if_below,
          transpose,
          gather_rows,
          gather_alike,
          fold,
          fold_rows,
          fold_columns,
          widen,
          narrow,
          widen_integers,
          saturate,
          requantise,
          unpack,
          multiply<false>,
          HasBf16 ? multiply<HasBf16> : nullptr,
          HasBf16 ? round_to_pairs : nullptr,
          HasBf16 ? pair_rows : nullptr,
          multiply_narrow,
          multiply_row,
          multiply_packed<HasVnni>,
          quantise_blocks,
          multiply_int8<HasVnni>,
          HasVnni ? nullptr : split_quads,
          slide,
          depthwise_for,
          weigh,
          score_alone,
          weigh_alone,
          attend_linearly,
          spread_square,
          join_square,
          spread_taps};
}

template <class Tiles>
constexpr VectorKernels with_amx(VectorKernels kernels) {
  kernels.multiply_pairs = multiply_pairs_on_amx<Tiles>;
  kernels.round_to_pairs = round_to_pairs;
  kernels.pair_rows = pair_rows;
  kernels.multiply_int8 = multiply_int8_on_amx<Tiles>;
  kernels.split_quads = nullptr;
  kernels.has_amx = true;
  return kernels;
}

constexpr VectorKernels kEmulatedAmx = with_amx<EmulatedTiles>(kernels_named("amx-emulated"));

}  // namespace
}  // namespace kiln::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace kiln::cpu {
namespace {

#ifdef __x86_64__
/// Linux lets a process use the tile registers only once it has asked to, as they enlarge the
/// frames of its signals. It refuses if a thread's alternate signal stack is too small for that.
bool acquire_amx() {
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XTILEDATA.
  return __builtin_cpu_supports("amx-bf16") && __builtin_cpu_supports("amx-int8") &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

/// The default comes first.
std::vector<VectorKernels> usable_kernels([[maybe_unused]] std::string_view wanted) {
#ifdef __x86_64__
  constexpr std::array kAvx512 = {N_AVX3::kernels_named("avx512"),
                                  N_AVX3::kernels_named<true>("avx512"),
                                  N_AVX3::kernels_named<true, true>("avx512")};
  constexpr std::array kAvx2 = {N_AVX2::kernels_named("avx2"), N_AVX2::kernels_named<true>("avx2")};
  constexpr auto kAmx = N_AVX3::with_amx<N_AVX3::AmxTiles>(N_AVX3::kernels_named<true>("amx"));
  std::vector<VectorKernels> usable;
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni"),
             has_bf16 = has_vnni && __builtin_cpu_supports("avx512bf16");
  const bool wants_amx = wanted.empty() || wanted == kAmx.name;
  if (wants_amx && has_bf16 && acquire_amx()) usable.push_back(kAmx);
  // On Intel's cores, VDPBF16PS is slower than the two FMAs that it replaces.
  const bool gains_by_bf16 = has_bf16 && !__builtin_cpu_is("intel");
  if (has_avx512) usable.push_back(kAvx512[gains_by_bf16 ? 2 : has_vnni ? 1 : 0]);
  if (has_avx2) usable.push_back(kAvx2[__builtin_cpu_supports("avxvnni") != 0]);
  return joined(usable, {N_SSE2::kernels_named("sse2"), has_bf16   ? N_AVX3::kEmulatedAmx
                                                        : has_avx2 ? N_AVX2::kEmulatedAmx
                                                                   : N_SSE2::kEmulatedAmx});
#else
  return {HWY_NAMESPACE::kernels_named(HWY_ARCH_ARM ? "neon" : "portable"),
          HWY_NAMESPACE::kEmulatedAmx};
#endif
}

VectorKernels choose_kernels() {
  const char* setting = std::getenv("GRAPHKILN_CPU_ISA");
  const std::string_view wanted = setting ? setting : "";
  const std::vector<VectorKernels> usable = usable_kernels(wanted);
  if (wanted.empty()) return usable[0];
  const auto found = std::ranges::find(usable, wanted, &VectorKernels::name);
  if (found == usable.end()) {
    reject("GRAPHKILN_CPU_ISA must be one of {} on this processor, found '{}'",
           bracketed(mapped(usable, [](const VectorKernels& kernels) { return kernels.name; })),
           wanted);
  }
  return *found;
}

}  // namespace

const VectorKernels& vector_kernels() {
  static const VectorKernels chosen = choose_kernels();
  return chosen;
}

}  // namespace kiln::cpu
#endif
