#include "model/tensor_proto.h"

#include <protozero/pbf_writer.hpp>

#include "model/wire.h"
#include "support/algorithm.h"
#include "support/arithmetic.h"
#include "support/text.h"

namespace kiln::onnx {
namespace {

enum TensorField : uint8_t {
  kDims = 1,
  kDataType = 2,
  kFloatData = 4,
  kInt32Data = 5,
  kInt64Data = 7,
  kName = 8,
  kRawData = 9,
  kDoubleData = 10,
  kUint64Data = 11,
  kExternalData = 13,
  kDataLocation = 14,
};

std::pair<std::string, std::string> read_entry(std::string_view message) {
  std::pair<std::string, std::string> entry;
  for (Fields fields(message); fields.next();) {
    if (fields.number() == 1) {
      entry.first = fields.bytes();
    } else if (fields.number() == 2) {
      entry.second = fields.bytes();
    }
  }
  return entry;
}

template <class T>
Tensor from_list(DType dtype, const Extents& shape, const std::vector<T>& values) {
  if (std::ssize(values) != count_of(shape)) {
    reject("the shape {} needs {} values, found {}", bracketed(shape), count_of(shape),
           values.size());
  }
  return Tensor::of(dtype, shape, values);
}

}  // namespace

struct TensorReader::Proto {
  std::string name;
  Extents shape;
  int64_t type_code = 0;
  std::optional<std::string_view> raw;
  std::vector<int64_t> integers;
  std::vector<float> floats;
  std::vector<double> doubles;
  bool is_external = false;
  std::map<std::string, std::string> external_data;

  explicit Proto(std::string_view message) {
    for (Fields fields(message); fields.next();) {
      switch (fields.number()) {
        case kDims: fields.append_to(shape); break;
        case kDataType: type_code = fields.integer(); break;
        case kName: name = fields.bytes(); break;
        case kRawData: raw = fields.bytes(); break;
        case kFloatData: fields.append_to(floats); break;
        case kDoubleData: fields.append_to(doubles); break;
        case kInt32Data:
        case kInt64Data:
        case kUint64Data: fields.append_to(integers); break;
        case kExternalData: external_data.insert(read_entry(fields.bytes())); break;
        case kDataLocation: is_external = fields.integer() == 1; break;
        default: break;
      }
    }
  }

  int64_t byte_count(const std::string& key, int64_t otherwise) const {
    if (!external_data.contains(key)) return otherwise;
    const auto number = parse_integer(external_data.at(key));
    if (!number || *number < 0) reject("'{}' is not a valid {}", external_data.at(key), key);
    return *number;
  }
};

TensorReader::TensorReader(const Path& path)
    : file_(std::make_shared<MappedFile>(path)), folder_(path.parent_path()) {}

NamedTensor TensorReader::read(std::string_view message) {
  const Proto proto(message);
  const auto decode = [&]() -> Tensor {
    const DType dtype = dtype_from_onnx(proto.type_code);
    if (proto.is_external) return external(proto, dtype);
    if (proto.raw) return {dtype, proto.shape, *proto.raw, file_};
    if (dtype == DType::F64) return from_list(dtype, proto.shape, proto.doubles);
    if (dtype == DType::F32) {
      return from_list(dtype, proto.shape, mapped(proto.floats, [](double x) { return x; }));
    }
    if (!is_narrow_float(dtype)) return from_list(dtype, proto.shape, proto.integers);
    const auto bits = std::make_shared<Tensor>(from_list(DType::U16, proto.shape, proto.integers));
    return {dtype, proto.shape, bits->bytes(), bits};
  };
  return {proto.name, within(fmt::format("tensor '{}'", proto.name), decode)};
}

Tensor TensorReader::external(const Proto& proto, DType dtype) {
  if (!proto.external_data.contains("location")) reject("its external data has no location");
  // Judged by spelling, so that Hugging Face's cache, which is made of links, still opens.
  const Path location = Path(proto.external_data.at("location")).lexically_normal();
  if (location.empty() || location.is_absolute() || *location.begin() == "..") {
    reject("its weights file '{}' is outside the model's folder", location.string());
  }
  const Path path = folder_ / location;
  return within(fmt::format("weights file {}", path.string()), [&]() -> Tensor {
    auto& file = weight_files_[location];
    if (!file) file = std::make_shared<MappedFile>(path);
    const int64_t offset = proto.byte_count("offset", 0);
    const int64_t length =
        proto.byte_count("length", checked_multiply(count_of(proto.shape), size_of(dtype)));
    if (checked_add(offset, length) > std::ssize(file->bytes())) {
      reject("it was cut short: expected at least {} bytes, found {}", offset + length,
             file->bytes().size());
    }
    return {dtype, proto.shape, file->bytes().substr(offset, length), file};
  });
}

Tensor read_tensor_proto(const Path& path) {
  return within(path.string(), [&] {
    TensorReader reader(path);
    if (reader.file_bytes().empty()) reject("the file is empty");
    return parse_message("an ONNX tensor", [&] { return reader.read(reader.file_bytes()).tensor; });
  });
}

void write_tensor_proto(const Path& path, const std::string& name, const Tensor& tensor) {
  std::string header;
  protozero::pbf_writer writer(header);
  for (const int64_t extent : tensor.shape()) writer.add_int64(kDims, extent);
  writer.add_int32(kDataType, onnx_code(tensor.dtype()));
  writer.add_string(kName, name);
  // The last field's key and length are written by hand, to spare a copy of the data.
  const auto wire = static_cast<int>(protozero::pbf_wire_type::length_delimited);
  protozero::add_varint_to_buffer(&header, kRawData << 3 | wire);
  protozero::add_varint_to_buffer(&header, tensor.bytes().size());
  write_file(path, {header, tensor.bytes()});
}

}  // namespace kiln::onnx
