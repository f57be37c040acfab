#pragma once

#include <cstdint>

/// The field numbers and enumerations of onnx.proto that Graphkiln reads or writes, by message.
namespace kiln::onnx {

struct ModelProto {
  static constexpr uint32_t kIrVersion = 1;
  static constexpr uint32_t kProducerName = 2;
  static constexpr uint32_t kProducerVersion = 3;
  static constexpr uint32_t kDomain = 4;
  static constexpr uint32_t kModelVersion = 5;
  static constexpr uint32_t kDocString = 6;
  static constexpr uint32_t kGraph = 7;
  static constexpr uint32_t kOpsetImport = 8;
  static constexpr uint32_t kMetadataProps = 14;
  static constexpr uint32_t kFunctions = 25;
};

struct OperatorSetIdProto {
  static constexpr uint32_t kDomain = 1;
  static constexpr uint32_t kVersion = 2;
};

struct FunctionProto {
  static constexpr uint32_t kName = 1;
  static constexpr uint32_t kInput = 4;
  static constexpr uint32_t kOutput = 5;
  static constexpr uint32_t kNode = 7;
  static constexpr uint32_t kOpsetImport = 9;
  static constexpr uint32_t kDomain = 10;
  static constexpr uint32_t kAttributeProto = 11;
  static constexpr uint32_t kOverload = 13;
};

struct GraphProto {
  static constexpr uint32_t kNode = 1;
  static constexpr uint32_t kName = 2;
  static constexpr uint32_t kInitializer = 5;
  static constexpr uint32_t kDocString = 10;
  static constexpr uint32_t kInput = 11;
  static constexpr uint32_t kOutput = 12;
  static constexpr uint32_t kSparseInitializer = 15;
};

struct NodeProto {
  static constexpr uint32_t kInput = 1;
  static constexpr uint32_t kOutput = 2;
  static constexpr uint32_t kName = 3;
  static constexpr uint32_t kOpType = 4;
  static constexpr uint32_t kAttribute = 5;
  static constexpr uint32_t kDomain = 7;
  static constexpr uint32_t kOverload = 8;
};

struct AttributeProto {
  static constexpr uint32_t kName = 1;
  static constexpr uint32_t kFloat = 2;
  static constexpr uint32_t kInt = 3;
  static constexpr uint32_t kString = 4;
  static constexpr uint32_t kTensor = 5;
  static constexpr uint32_t kGraph = 6;
  static constexpr uint32_t kFloats = 7;
  static constexpr uint32_t kInts = 8;
  static constexpr uint32_t kStrings = 9;
  static constexpr uint32_t kType = 20;
  static constexpr uint32_t kRefAttrName = 21;
  static constexpr uint32_t kSparseTensor = 22;

  /// The values of the field `type`.
  enum AttributeType : int32_t {
    kTypeFloat = 1,
    kTypeInt = 2,
    kTypeString = 3,
    kTypeTensor = 4,
    kTypeGraph = 5,
    kTypeFloats = 6,
    kTypeInts = 7,
    kTypeStrings = 8,
  };
};

struct ValueInfoProto {
  static constexpr uint32_t kName = 1;
  static constexpr uint32_t kType = 2;
};

struct TypeProto {
  static constexpr uint32_t kTensorType = 1;
  static constexpr uint32_t kSequenceType = 4;
  static constexpr uint32_t kOptionalType = 9;

  // The fields of the messages that those hold. Only a tensor type has a shape.
  static constexpr uint32_t kElemType = 1;
  static constexpr uint32_t kShape = 2;
};

struct TensorShapeProto {
  static constexpr uint32_t kDim = 1;

  // The fields of each dimension.
  static constexpr uint32_t kDimValue = 1;
  static constexpr uint32_t kDimParam = 2;
};

struct TensorProto {
  static constexpr uint32_t kDims = 1;
  static constexpr uint32_t kDataType = 2;
  static constexpr uint32_t kFloatData = 4;
  static constexpr uint32_t kInt32Data = 5;
  static constexpr uint32_t kInt64Data = 7;
  static constexpr uint32_t kName = 8;
  static constexpr uint32_t kRawData = 9;
  static constexpr uint32_t kDoubleData = 10;
  static constexpr uint32_t kUint64Data = 11;
  static constexpr uint32_t kDocString = 12;
  static constexpr uint32_t kExternalData = 13;
  static constexpr uint32_t kDataLocation = 14;

  /// The value of the field `data_location` for data in another file.
  static constexpr int32_t kLocationExternal = 1;
};

struct SparseTensorProto {
  static constexpr uint32_t kValues = 1;
  static constexpr uint32_t kIndices = 2;
  static constexpr uint32_t kDims = 3;
};

struct StringStringEntryProto {
  static constexpr uint32_t kKey = 1;
  static constexpr uint32_t kValue = 2;
};

/// OptionalProto has the same numbers.
struct SequenceProto {
  static constexpr uint32_t kName = 1;
  static constexpr uint32_t kElemType = 2;
  static constexpr uint32_t kTensorValues = 3;
  static constexpr uint32_t kSequenceValues = 5;

  /// The values of the field `elem_type`.
  enum ElementType : int32_t { kTypeTensor = 1, kTypeSequence = 3 };
};

}  // namespace kiln::onnx
