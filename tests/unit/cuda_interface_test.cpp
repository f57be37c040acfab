// Our own declarations of NVIDIA's interfaces, against the toolkit's headers where there are any.

#include <gtest/gtest.h>

#include "targets/cuda/libraries/cublas_api.h"
#include "targets/cuda/libraries/driver_api.h"

#if __has_include(<cublasLt.h>)
#include <cublasLt.h>
#include <cuda.h>

namespace kiln::cuda {
namespace {

template <class Result, class... Parameters>
std::vector<size_t> sizes_in(Result (*)(Parameters...)) {
  return {sizeof(Result), sizeof(Parameters)...};  // NOLINT(bugprone-sizeof-expression)
}

// NOLINTBEGIN(bugprone-macro-parentheses)
#define EXPECT_SAME_CALL(name) \
  EXPECT_EQ(sizes_in(decltype(Api::name){}), sizes_in(decltype(&name){}))
// NOLINTEND(bugprone-macro-parentheses)

TEST(CudaInterface, DriverMatchesItsHeader) {
  using namespace driver;
  const std::vector<int> ours = {kClockRate,
                                 kProcessorCount,
                                 kMemoryClockRate,
                                 kMemoryBusWidth,
                                 kCapabilityMajor,
                                 kCapabilityMinor,
                                 kMaxDynamicSharedBytes,
                                 kStreamNonBlocking,
                                 kCaptureThreadLocal,
                                 kEventRecordExternal,
                                 kEventDisableTiming,
                                 kMemoryTypeDevice,
                                 kHostAllocDeviceMap,
                                 kProgrammaticStreamSerialization,
                                 kTensorMapFloat16,
                                 kTensorMapFloat32,
                                 kTensorMapBFloat16,
                                 kTensorMapTFloat32,
                                 kSetCaptureDependencies,
                                 kSwizzle128,
                                 kL2Promotion128};
  const std::vector<int> theirs = {CU_DEVICE_ATTRIBUTE_CLOCK_RATE,
                                   CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
                                   CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE,
                                   CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH,
                                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                                   CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                                   CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                   CU_STREAM_NON_BLOCKING,
                                   CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
                                   CU_EVENT_RECORD_EXTERNAL,
                                   CU_EVENT_DISABLE_TIMING,
                                   CU_MEMORYTYPE_DEVICE,
                                   CU_MEMHOSTALLOC_DEVICEMAP,
                                   CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                                   CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                   CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                   CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
                                   CU_STREAM_SET_CAPTURE_DEPENDENCIES,
                                   CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B};
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(sizeof(KernelNodeParams), sizeof(CUDA_KERNEL_NODE_PARAMS));
  EXPECT_EQ(offsetof(KernelNodeParams, arguments), offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams));
  EXPECT_EQ(sizeof(Memcpy2D), sizeof(CUDA_MEMCPY2D));
  EXPECT_EQ(offsetof(Memcpy2D, to.device), offsetof(CUDA_MEMCPY2D, dstDevice));
  EXPECT_SAME_CALL(cuStreamGetCaptureInfo_v3);
  EXPECT_SAME_CALL(cuGraphExecKernelNodeSetParams_v2);
  EXPECT_SAME_CALL(cuStreamUpdateCaptureDependencies_v2);
  EXPECT_SAME_CALL(cuLaunchKernelEx);
  EXPECT_SAME_CALL(cuTensorMapEncodeTiled);
  EXPECT_SAME_CALL(cuTensorMapEncodeIm2col);
  EXPECT_SAME_CALL(cuMemsetD8Async);
  EXPECT_SAME_CALL(cuGraphInstantiateWithFlags);
}

TEST(CudaInterface, CublasMatchesItsHeader) {
  using namespace cublas;
  const std::vector<int> ours = {kFloat32,
                                 kFloat64,
                                 kFloat16,
                                 kBFloat16,
                                 kCompute32,
                                 kCompute64,
                                 kComputeTf32,
                                 kLayoutBatchCount,
                                 kLayoutBatchStride,
                                 kTransposeA,
                                 kTransposeB,
                                 kEpilogue,
                                 kBiasPointer,
                                 kEpilogueBias,
                                 kMaxWorkspaceBytes,
                                 kReductionSchemeMask,
                                 kMinAlignmentA,
                                 kMinAlignmentA + 3,
                                 kReduceInComputeType};
  const std::vector<int> theirs = {CUDA_R_32F,
                                   CUDA_R_64F,
                                   CUDA_R_16F,
                                   CUDA_R_16BF,
                                   CUBLAS_COMPUTE_32F,
                                   CUBLAS_COMPUTE_64F,
                                   CUBLAS_COMPUTE_32F_FAST_TF32,
                                   CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
                                   CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                   CUBLASLT_MATMUL_DESC_TRANSA,
                                   CUBLASLT_MATMUL_DESC_TRANSB,
                                   CUBLASLT_MATMUL_DESC_EPILOGUE,
                                   CUBLASLT_MATMUL_DESC_BIAS_POINTER,
                                   CUBLASLT_EPILOGUE_BIAS,
                                   CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
                                   CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                                   CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
                                   CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE};
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(sizeof(Heuristic), sizeof(cublasLtMatmulHeuristicResult_t));
  EXPECT_SAME_CALL(cublasLtMatmul);
  EXPECT_SAME_CALL(cublasLtMatmulAlgoGetHeuristic);
  EXPECT_SAME_CALL(cublasLtMatrixLayoutCreate);
}

}  // namespace
}  // namespace kiln::cuda
#else
TEST(CudaInterface, MatchesItsHeaders) { GTEST_SKIP() << "no CUDA toolkit is installed"; }
#endif
