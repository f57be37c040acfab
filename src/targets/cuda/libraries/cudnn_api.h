#pragma once

#include <cstdint>

#include "targets/cuda/libraries/search.h"

/// The part of cuDNN's graph interface that is used here. A test checks it against cudnn.h.
namespace kiln::cuda::cudnn {

using Status = int;
using Handle = void*;  ///< Of the library, or of one of its descriptors.

constexpr int kFloat32 = 0, kFloat16 = 2, kBFloat16 = 9, kCrossCorrelation = 1;

/// Kinds of descriptor.
constexpr int kConvolution = 1, kEngine = 2, kConfiguration = 3, kHeuristics = 4, kPlan = 5,
              kForward = 10, kGraph = 15, kPointers = 16, kTensor = 17;

/// Types of attribute.
constexpr int kHandleType = 0, kDataType = 1, kInt64Type = 3, kFloatType = 4, kPointerType = 6,
              kConvolutionModeType = 7, kHeuristicsModeType = 8, kNumericalNoteType = 11,
              kDescriptorType = 15, kBehaviourNoteType = 19;

struct Attribute {
  int name, type;
};

constexpr Attribute kComputeType{100, kDataType}, kConvolutionMode{101, kConvolutionModeType},
    kDilations{102, kInt64Type}, kFilterStrides{103, kInt64Type}, kPaddingAfter{104, kInt64Type},
    kPaddingBefore{105, kInt64Type}, kSpatialAxes{106, kInt64Type};
constexpr Attribute kHeuristicsMode{200, kHeuristicsModeType},
    kHeuristicsGraph{201, kDescriptorType}, kHeuristicsResults{202, kDescriptorType},
    kConfigurationEngine{300, kDescriptorType};
constexpr Attribute kPlanHandle{400, kHandleType}, kPlanConfiguration{401, kDescriptorType},
    kPlanWorkspaceBytes{402, kInt64Type};
constexpr Attribute kAlpha{700, kFloatType}, kBeta{701, kFloatType},
    kForwardConvolution{702, kDescriptorType}, kForwardWeights{703, kDescriptorType},
    kForwardImage{704, kDescriptorType}, kForwardResult{705, kDescriptorType};
constexpr Attribute kGraphHandle{800, kHandleType}, kGraphOperations{801, kDescriptorType};
constexpr Attribute kTensorAlignment{900, kInt64Type}, kTensorType{901, kDataType},
    kTensorExtents{902, kInt64Type}, kTensorStrides{903, kInt64Type},
    kTensorNumber{906, kInt64Type};
constexpr Attribute kPointerNumbers{1000, kInt64Type}, kPointerValues{1001, kPointerType},
    kWorkspace{1003, kPointerType};
constexpr Attribute kNumericalNotes{1303, kNumericalNoteType},
    kBehaviourNotes{1305, kBehaviourNoteType};

constexpr int kFallbackHeuristics = 2, kFastHeuristics = 3;
constexpr int kTensorCores = 0, kNarrowsInputs = 1, kNarrowSums = 2, kFourier = 3,
              kNondeterministic = 4, kWinograd = 5;
constexpr int kCompilesAtRunTime = 0;

struct CudnnApi {
  SharedLibrary library = open_toolkit_library("libcudnn.so.9", "cudnn");
  LIBRARY_FUNCTION(cudnnGetVersion, size_t());
  LIBRARY_FUNCTION(cudnnGetCudartVersion, size_t());
  LIBRARY_FUNCTION(cudnnGetErrorString, const char*(Status));
  LIBRARY_FUNCTION(cudnnCreate, Status(Handle*));
  LIBRARY_FUNCTION(cudnnDestroy, Status(Handle));
  LIBRARY_FUNCTION(cudnnSetStream, Status(Handle, void*));
  LIBRARY_FUNCTION(cudnnBackendCreateDescriptor, Status(int, Handle*));
  LIBRARY_FUNCTION(cudnnBackendDestroyDescriptor, Status(Handle));
  LIBRARY_FUNCTION(cudnnBackendFinalize, Status(Handle));
  LIBRARY_FUNCTION(cudnnBackendSetAttribute, Status(Handle, int, int, int64_t, const void*));
  LIBRARY_FUNCTION(cudnnBackendGetAttribute, Status(Handle, int, int, int64_t, int64_t*, void*));
  LIBRARY_FUNCTION(cudnnBackendExecute, Status(Handle, Handle, Handle));
};

const CudnnApi& api();

/// Graphkiln does without it where it is not.
bool is_installed();

}  // namespace kiln::cuda::cudnn
