#pragma once

#include "model/tensor.h"
#include "support/files.h"

namespace kiln::onnx {

struct NamedTensor {
  std::string name;
  Tensor tensor;
};

/// Reads the TensorProto messages of one file, and the external data that they name.
class TensorReader {
 public:
  explicit TensorReader(const Path& path);

  std::string_view file_bytes() const { return file_->bytes(); }

  /// `message` must lie within file_bytes(): raw data is not copied.
  NamedTensor read(std::string_view message);

 private:
  struct Proto;
  Tensor external(const Proto& proto, DType dtype);

  std::shared_ptr<const MappedFile> file_;
  Path folder_;
  std::map<std::string, std::shared_ptr<const MappedFile>> weight_files_;
};

Tensor read_tensor_proto(const Path& path);
void write_tensor_proto(const Path& path, const std::string& name, const Tensor& tensor);

}  // namespace kiln::onnx
