#pragma once

#include <array>
#include <cstdint>

#include "support/shared_library.h"

/// The part of CUDA's driver interface that is used here, so that building needs no toolkit. Names
/// and numbers are those of cuda.h, against which a test checks them.
namespace kiln::cuda::driver {

using Result = int;
using Pointer = uint64_t;
using Context = struct OpaqueContext*;
using Module = struct OpaqueModule*;
using Function = struct OpaqueFunction*;
using Stream = struct OpaqueStream*;
using Event = struct OpaqueEvent*;
using Graph = struct OpaqueGraph*;
using GraphNode = struct OpaqueGraphNode*;
using GraphExec = struct OpaqueGraphExec*;

constexpr int kClockRate = 13, kProcessorCount = 16, kMemoryClockRate = 36, kMemoryBusWidth = 37;
constexpr int kL2CacheSize = 38, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMaxDynamicSharedBytes = 8, kPointerMemoryType = 2, kInvalidValue = 1;
constexpr int kNotInitialized = 3, kStubLibrary = 34, kNoDevice = 100, kCaptureImplicit = 906;
constexpr int kStreamNonBlocking = 1, kCaptureThreadLocal = 1, kEventRecordExternal = 1;
constexpr int kEventDisableTiming = 2, kHostAllocDeviceMap = 2, kMemoryTypeDevice = 2;
constexpr int kProgrammaticStreamSerialization = 6, kSetCaptureDependencies = 1;
constexpr int kTensorMapBytes = 0, kTensorMapFloat16 = 6, kTensorMapFloat32 = 7,
              kTensorMapBFloat16 = 9, kTensorMapTFloat32 = 11;
constexpr int kSwizzle128 = 3, kL2Promotion128 = 2, kJitOptimizationLevel = 7;

struct LaunchAttribute {
  int id;
  alignas(8) std::array<int, 16> value;
};

struct LaunchConfig {
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  Stream stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct KernelNodeParams {
  Function function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes;
  void **arguments, **extra;
  void* kernel;
  Context context;
};

struct Memcpy2D {
  struct Side {
    size_t x, y;
    int memory_type;
    void* host;
    Pointer device;
    void* array;
    size_t pitch;
  };

  Side from, to;
  size_t bytes, count;
};

struct alignas(128) EncodedTensorMap {
  std::array<uint64_t, 16> opaque;
};

struct DriverApi {
  SharedLibrary library{"libcuda.so.1"};
  LIBRARY_FUNCTION(cuGetErrorName, Result(Result, const char**));
  LIBRARY_FUNCTION(cuGetErrorString, Result(Result, const char**));
  LIBRARY_FUNCTION(cuInit, Result(unsigned));
  LIBRARY_FUNCTION(cuDeviceGetCount, Result(int*));
  LIBRARY_FUNCTION(cuDeviceGet, Result(int*, int));
  LIBRARY_FUNCTION(cuDeviceGetName, Result(char*, int, int));
  LIBRARY_FUNCTION(cuDeviceGetAttribute, Result(int*, int, int));
  LIBRARY_FUNCTION(cuDeviceTotalMem_v2, Result(size_t*, int));
  LIBRARY_FUNCTION(cuDevicePrimaryCtxRetain, Result(Context*, int));
  LIBRARY_FUNCTION(cuCtxPushCurrent_v2, Result(Context));
  LIBRARY_FUNCTION(cuCtxPopCurrent_v2, Result(Context*));

  LIBRARY_FUNCTION(cuMemAlloc_v2, Result(Pointer*, size_t));
  LIBRARY_FUNCTION(cuMemFree_v2, Result(Pointer));
  LIBRARY_FUNCTION(cuMemGetInfo_v2, Result(size_t*, size_t*));
  LIBRARY_FUNCTION(cuMemHostAlloc, Result(void**, size_t, unsigned));
  LIBRARY_FUNCTION(cuMemFreeHost, Result(void*));
  LIBRARY_FUNCTION(cuPointerGetAttributes, Result(unsigned, int*, void**, Pointer));
  LIBRARY_FUNCTION(cuMemHostGetDevicePointer_v2, Result(Pointer*, void*, unsigned));
  LIBRARY_FUNCTION(cuMemcpyHtoDAsync_v2, Result(Pointer, const void*, size_t, Stream));
  LIBRARY_FUNCTION(cuMemcpyDtoHAsync_v2, Result(void*, Pointer, size_t, Stream));
  LIBRARY_FUNCTION(cuMemcpyDtoDAsync_v2, Result(Pointer, Pointer, size_t, Stream));
  LIBRARY_FUNCTION(cuMemcpy2DAsync_v2, Result(const Memcpy2D*, Stream));
  LIBRARY_FUNCTION(cuMemsetD8Async, Result(Pointer, unsigned char, size_t, Stream));

  LIBRARY_FUNCTION(cuModuleLoadDataEx, Result(Module*, const void*, unsigned, int*, void**));
  LIBRARY_FUNCTION(cuModuleUnload, Result(Module));
  LIBRARY_FUNCTION(cuModuleGetFunction, Result(Function*, Module, const char*));
  LIBRARY_FUNCTION(cuFuncSetAttribute, Result(Function, int, int));
  LIBRARY_FUNCTION(cuLaunchKernelEx, Result(const LaunchConfig*, Function, void**, void**));
  LIBRARY_FUNCTION(cuTensorMapEncodeTiled,
                   Result(EncodedTensorMap*, int, uint32_t, Pointer, const uint64_t*,
                          const uint64_t*, const uint32_t*, const uint32_t*, int, int, int, int));
  LIBRARY_FUNCTION(cuTensorMapEncodeIm2col,
                   Result(EncodedTensorMap*, int, uint32_t, Pointer, const uint64_t*,
                          const uint64_t*, const int*, const int*, uint32_t, uint32_t,
                          const uint32_t*, int, int, int, int));

  LIBRARY_FUNCTION(cuStreamCreate, Result(Stream*, unsigned));
  LIBRARY_FUNCTION(cuStreamDestroy_v2, Result(Stream));
  LIBRARY_FUNCTION(cuStreamSynchronize, Result(Stream));
  LIBRARY_FUNCTION(cuStreamWaitEvent, Result(Stream, Event, unsigned));
  LIBRARY_FUNCTION(cuEventSynchronize, Result(Event));
  LIBRARY_FUNCTION(cuEventCreate, Result(Event*, unsigned));
  LIBRARY_FUNCTION(cuEventDestroy_v2, Result(Event));
  LIBRARY_FUNCTION(cuEventRecordWithFlags, Result(Event, Stream, unsigned));
  LIBRARY_FUNCTION(cuEventElapsedTime_v2, Result(float*, Event, Event));

  LIBRARY_FUNCTION(cuStreamIsCapturing, Result(Stream, int*));
  LIBRARY_FUNCTION(cuStreamBeginCapture_v2, Result(Stream, int));
  LIBRARY_FUNCTION(cuStreamEndCapture, Result(Stream, Graph*));
  LIBRARY_FUNCTION(cuStreamGetCaptureInfo_v3, Result(Stream, int*, uint64_t*, Graph*,
                                                     const GraphNode**, const void**, size_t*));
  LIBRARY_FUNCTION(cuStreamUpdateCaptureDependencies_v2,
                   Result(Stream, GraphNode*, const void*, size_t, unsigned));
  LIBRARY_FUNCTION(cuGraphExecKernelNodeSetParams_v2,
                   Result(GraphExec, GraphNode, const KernelNodeParams*));
  LIBRARY_FUNCTION(cuGraphGetNodes, Result(Graph, void**, size_t*));
  LIBRARY_FUNCTION(cuGraphDestroy, Result(Graph));
  LIBRARY_FUNCTION(cuGraphInstantiateWithFlags, Result(GraphExec*, Graph, uint64_t));
  LIBRARY_FUNCTION(cuGraphExecDestroy, Result(GraphExec));
  LIBRARY_FUNCTION(cuGraphLaunch, Result(GraphExec, Stream));
};

/// The newest CUDA that the installed driver supports: 13000 for 13.0. It asks little enough of the
/// driver to work on one that is too old for api().
int version();

const DriverApi& api();

/// Throws SystemError, with `action` and the driver's own words, unless all went well.
void check(Result result, std::string_view action);

}  // namespace kiln::cuda::driver
