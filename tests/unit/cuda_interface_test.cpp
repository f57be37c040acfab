// Our own declarations of NVIDIA's interfaces, against the toolkit's headers where there are any.

#include <gtest/gtest.h>

#include "targets/cuda/libraries/cublas_api.h"
#include "targets/cuda/libraries/cudnn_api.h"
#include "targets/cuda/libraries/driver_api.h"

#if __has_include(<cudnn.h>)
#include <cudnn.h>
#endif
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
  EXPECT_EQ(sizes_in(decltype(api().name){}), sizes_in(decltype(&name){}))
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
                                 kPointerMemoryType,
                                 kInvalidValue,
                                 kNotInitialized,
                                 kStubLibrary,
                                 kNoDevice,
                                 kCaptureImplicit,
                                 kProgrammaticStreamSerialization,
                                 kTensorMapBytes,
                                 kTensorMapFloat16,
                                 kTensorMapFloat32,
                                 kTensorMapBFloat16,
                                 kTensorMapTFloat32,
                                 kSetCaptureDependencies,
                                 kSwizzle128,
                                 kL2Promotion128,
                                 kJitOptimizationLevel};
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
                                   CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
                                   CUDA_ERROR_INVALID_VALUE,
                                   CUDA_ERROR_NOT_INITIALIZED,
                                   CUDA_ERROR_STUB_LIBRARY,
                                   CUDA_ERROR_NO_DEVICE,
                                   CUDA_ERROR_STREAM_CAPTURE_IMPLICIT,
                                   CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                                   CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                   CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
                                   CU_TENSOR_MAP_DATA_TYPE_FLOAT32,
                                   CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
                                   CU_TENSOR_MAP_DATA_TYPE_TFLOAT32,
                                   CU_STREAM_SET_CAPTURE_DEPENDENCIES,
                                   CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                                   CU_JIT_OPTIMIZATION_LEVEL};
  EXPECT_EQ(ours, theirs);
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(EncodedTensorMap), sizeof(CUtensorMap));
  EXPECT_EQ(sizeof(KernelNodeParams), sizeof(CUDA_KERNEL_NODE_PARAMS));
  EXPECT_EQ(offsetof(KernelNodeParams, arguments), offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams));
  EXPECT_EQ(sizeof(Memcpy2D), sizeof(CUDA_MEMCPY2D));
  EXPECT_EQ(offsetof(Memcpy2D, to.device), offsetof(CUDA_MEMCPY2D, dstDevice));
  EXPECT_SAME_CALL(cuMemGetInfo_v2);
  EXPECT_SAME_CALL(cuStreamIsCapturing);
  EXPECT_SAME_CALL(cuStreamGetCaptureInfo_v3);
  EXPECT_SAME_CALL(cuGraphExecKernelNodeSetParams_v2);
  EXPECT_SAME_CALL(cuStreamUpdateCaptureDependencies_v2);
  EXPECT_SAME_CALL(cuLaunchKernelEx);
  EXPECT_SAME_CALL(cuPointerGetAttributes);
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

#ifdef CUDNN_VERSION
TEST(CudaInterface, CudnnMatchesItsHeader) {
  using namespace cudnn;
  const std::vector<std::pair<int, int>> constants = {
      {kFloat32, CUDNN_DATA_FLOAT},
      {kFloat16, CUDNN_DATA_HALF},
      {kBFloat16, CUDNN_DATA_BFLOAT16},
      {kCrossCorrelation, CUDNN_CROSS_CORRELATION},
      {kConvolution, CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR},
      {kEngine, CUDNN_BACKEND_ENGINE_DESCRIPTOR},
      {kConfiguration, CUDNN_BACKEND_ENGINECFG_DESCRIPTOR},
      {kHeuristics, CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR},
      {kPlan, CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR},
      {kForward, CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR},
      {kGraph, CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR},
      {kPointers, CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR},
      {kTensor, CUDNN_BACKEND_TENSOR_DESCRIPTOR},
      {kFallbackHeuristics, CUDNN_HEUR_MODE_FALLBACK},
      {kFastHeuristics, CUDNN_HEUR_MODE_A},
      {kTensorCores, CUDNN_NUMERICAL_NOTE_TENSOR_CORE},
      {kNarrowsInputs, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS},
      {kNarrowSums, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION},
      {kFourier, CUDNN_NUMERICAL_NOTE_FFT},
      {kNondeterministic, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC},
      {kWinograd, CUDNN_NUMERICAL_NOTE_WINOGRAD},
      {kCompilesAtRunTime, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION},
      {kComputeType.name, CUDNN_ATTR_CONVOLUTION_COMP_TYPE},
      {kConvolutionMode.name, CUDNN_ATTR_CONVOLUTION_CONV_MODE},
      {kDilations.name, CUDNN_ATTR_CONVOLUTION_DILATIONS},
      {kFilterStrides.name, CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES},
      {kPaddingAfter.name, CUDNN_ATTR_CONVOLUTION_POST_PADDINGS},
      {kPaddingBefore.name, CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS},
      {kSpatialAxes.name, CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS},
      {kHeuristicsMode.name, CUDNN_ATTR_ENGINEHEUR_MODE},
      {kHeuristicsGraph.name, CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH},
      {kHeuristicsResults.name, CUDNN_ATTR_ENGINEHEUR_RESULTS},
      {kConfigurationEngine.name, CUDNN_ATTR_ENGINECFG_ENGINE},
      {kPlanHandle.name, CUDNN_ATTR_EXECUTION_PLAN_HANDLE},
      {kPlanConfiguration.name, CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG},
      {kPlanWorkspaceBytes.name, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE},
      {kAlpha.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA},
      {kBeta.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
      {kForwardConvolution.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC},
      {kForwardWeights.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W},
      {kForwardImage.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X},
      {kForwardResult.name, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y},
      {kGraphHandle.name, CUDNN_ATTR_OPERATIONGRAPH_HANDLE},
      {kGraphOperations.name, CUDNN_ATTR_OPERATIONGRAPH_OPS},
      {kTensorAlignment.name, CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT},
      {kTensorType.name, CUDNN_ATTR_TENSOR_DATA_TYPE},
      {kTensorExtents.name, CUDNN_ATTR_TENSOR_DIMENSIONS},
      {kTensorStrides.name, CUDNN_ATTR_TENSOR_STRIDES},
      {kTensorNumber.name, CUDNN_ATTR_TENSOR_UNIQUE_ID},
      {kPointerNumbers.name, CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS},
      {kPointerValues.name, CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS},
      {kWorkspace.name, CUDNN_ATTR_VARIANT_PACK_WORKSPACE},
      {kNumericalNotes.name, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE},
      {kBehaviourNotes.name, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE},
      {kHandleType, CUDNN_TYPE_HANDLE},
      {kDataType, CUDNN_TYPE_DATA_TYPE},
      {kInt64Type, CUDNN_TYPE_INT64},
      {kFloatType, CUDNN_TYPE_FLOAT},
      {kPointerType, CUDNN_TYPE_VOID_PTR},
      {kConvolutionModeType, CUDNN_TYPE_CONVOLUTION_MODE},
      {kHeuristicsModeType, CUDNN_TYPE_HEUR_MODE},
      {kNumericalNoteType, CUDNN_TYPE_NUMERICAL_NOTE},
      {kDescriptorType, CUDNN_TYPE_BACKEND_DESCRIPTOR},
      {kBehaviourNoteType, CUDNN_TYPE_BEHAVIOR_NOTE},
  };
  for (size_t i = 0; i < constants.size(); ++i)
    EXPECT_EQ(constants[i].first, constants[i].second) << "constant " << i;
  EXPECT_SAME_CALL(cudnnBackendSetAttribute);
  EXPECT_SAME_CALL(cudnnBackendGetAttribute);
  EXPECT_SAME_CALL(cudnnBackendExecute);
}
#endif

}  // namespace
}  // namespace kiln::cuda
#else
TEST(CudaInterface, MatchesItsHeaders) { GTEST_SKIP() << "no CUDA toolkit is installed"; }
#endif
