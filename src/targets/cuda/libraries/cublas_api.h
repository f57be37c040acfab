#pragma once

#include <array>
#include <cstdint>

#include "targets/cuda/libraries/search.h"

/// The part of cuBLASLt's interface that is used here. A test checks it against cublasLt.h.
namespace kiln::cuda::cublas {

using Status = int;
using Handle = void*;  ///< Of the library, or of one of its descriptors.
using Pointer = uint64_t;

constexpr int kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14;
constexpr int kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77;
constexpr int kLayoutBatchCount = 5, kLayoutBatchStride = 6;
constexpr int kTransposeA = 3, kTransposeB = 4, kEpilogue = 7, kBiasPointer = 8, kEpilogueBias = 4;
constexpr int kMaxWorkspaceBytes = 1, kReductionSchemeMask = 3, kMinAlignmentA = 5;
constexpr int kReduceInComputeType = 2;

struct Heuristic {
  std::array<uint64_t, 8> algorithm;
  size_t workspace_bytes;
  Status status;
  float waves;
  std::array<int, 4> reserved;
};

struct CublasApi {
  using Setter = Status(Handle, int, const void*, size_t);

  SharedLibrary library = open_toolkit_library("libcublasLt.so.13");
  LIBRARY_FUNCTION(cublasLtGetVersion, size_t());
  LIBRARY_FUNCTION(cublasLtGetStatusString, const char*(Status));
  LIBRARY_FUNCTION(cublasLtCreate, Status(Handle*));
  LIBRARY_FUNCTION(cublasLtDestroy, Status(Handle));
  LIBRARY_FUNCTION(cublasLtMatmulDescCreate, Status(Handle*, int, int));
  LIBRARY_FUNCTION(cublasLtMatmulDescDestroy, Status(Handle));
  LIBRARY_FUNCTION(cublasLtMatmulDescSetAttribute, Setter);
  LIBRARY_FUNCTION(cublasLtMatrixLayoutCreate, Status(Handle*, int, uint64_t, uint64_t, int64_t));
  LIBRARY_FUNCTION(cublasLtMatrixLayoutDestroy, Status(Handle));
  LIBRARY_FUNCTION(cublasLtMatrixLayoutSetAttribute, Setter);
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceCreate, Status(Handle*));
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceDestroy, Status(Handle));
  LIBRARY_FUNCTION(cublasLtMatmulPreferenceSetAttribute, Setter);
  LIBRARY_FUNCTION(cublasLtMatmulAlgoGetHeuristic, Status(Handle, Handle, Handle, Handle, Handle,
                                                          Handle, Handle, int, Heuristic*, int*));
  LIBRARY_FUNCTION(cublasLtMatmul, Status(Handle, Handle, const void*, Pointer, Handle, Pointer,
                                          Handle, const void*, Pointer, Handle, Pointer, Handle,
                                          const void*, Pointer, size_t, void*));
};

const CublasApi& api();
bool is_installed();

}  // namespace kiln::cuda::cublas
