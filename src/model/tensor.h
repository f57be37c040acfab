#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "model/dtype.h"

namespace kiln {

using Extents = std::vector<int64_t>;

/// Refuses negative extents and overflow.
int64_t count_of(const Extents& shape);

/// The distance, in elements, between neighbours along each axis of a row-major array.
Extents strides_of(const Extents& shape);

/// These refuse what a file may not ask for.
void check_rank(size_t axes);
void check_size(DType dtype, const Extents& shape);

/// Where a tensor lies, if not on the GPU with some number.
constexpr int kHost = -1;

/// A dense row-major array. Copies share their bytes, which need not be aligned.
class Tensor {
 public:
  Tensor() = default;
  /// Uninitialised, on the host.
  Tensor(DType dtype, Extents shape);
  /// A view of `bytes`, which `owner` keeps alive. Refuses the wrong number of bytes.
  Tensor(DType dtype, Extents shape, std::string_view bytes,
         const std::shared_ptr<const void>& owner, int device = kHost);
  static Tensor at(const void* address, int device, DType dtype, Extents shape,
                   const std::shared_ptr<const void>& owner);

  /// Here and below, T is double, int64_t or uint64_t, and values convert as in ONNX's Cast.
  template <class T>
  static Tensor of(DType dtype, Extents shape, const std::vector<T>& values) {
    Tensor tensor(dtype, std::move(shape));
    tensor.write<T>(0, values);
    return tensor;
  }

  DType dtype() const { return dtype_; }
  const Extents& shape() const { return shape_; }
  int rank() const { return static_cast<int>(shape_.size()); }
  int64_t count() const { return count_; }
  int device() const { return device_; }
  std::shared_ptr<const void> owner() const { return data_; }
  bool is_on_host() const { return device_ == kHost; }
  /// Of a tensor on a GPU, only their address and number may be used.
  std::string_view bytes() const { return {data_.get(), size_t(count_ * size_of(dtype_))}; }
  /// Only for a tensor that is there to be filled.
  char* writable_bytes() const { return const_cast<char*>(data_.get()); }

  template <class T>
  void read(int64_t first, std::span<T> values) const;
  template <class T>
  void write(int64_t first, std::span<const T> values);

  template <class T>
  std::vector<T> values() const {
    std::vector<T> all(count_);
    read<T>(0, all);
    return all;
  }

  Tensor reshaped(Extents shape) const;
  /// The same bits as another type of their size.
  Tensor reinterpreted(DType dtype) const;
  Tensor cloned() const;

  /// "float32 [2, 3]"
  std::string describe() const;

  /// Whether type, shape and bits are the same.
  bool operator==(const Tensor& other) const;

 private:
  DType dtype_ = DType::F32;
  int device_ = kHost;
  Extents shape_ = {0};
  int64_t count_ = 0;
  std::shared_ptr<const char> data_;
};

using NamedTensors = std::map<std::string, Tensor>;

}  // namespace kiln
