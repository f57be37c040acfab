#include "model/tensor.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>

#include "model/elements.h"
#include "support/arithmetic.h"
#include "support/limits.h"
#include "support/mapped_file.h"
#include "support/text.h"

namespace kiln {

int64_t count_of(const Extents& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    if (extent < 0) reject("the shape {} has a negative size", bracketed(shape));
    count = checked_multiply(count, extent);
  }
  return count;
}

Extents strides_of(const Extents& shape) {
  Extents strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = checked_multiply(strides[axis - 1], shape[axis - 1]);
  }
  return strides;
}

void check_rank(size_t axes) {
  if (axes > limits::kAxes) reject("a tensor has more than {} axes", limits::kAxes);
}

// Strides must fit even where an axis is empty.
void check_size(DType dtype, const Extents& shape) {
  check_rank(shape.size());
  int64_t room = limits::kTensorBytes / size_of(dtype);
  for (const int64_t extent : shape) room /= std::max<int64_t>(extent, 1);
  if (room == 0)
    reject("{} {} is beyond the {} bytes that a tensor may have", dtype, bracketed(shape),
           limits::kTensorBytes);
}

Tensor::Tensor(DType dtype, Extents shape)
    : dtype_(dtype), shape_(std::move(shape)), count_(count_of(shape_)) {
  const int64_t size = checked_multiply(count_, size_of(dtype));
  data_.reset(static_cast<char*>(std::malloc(std::max<int64_t>(size, 1))), std::free);
  if (!data_) fail("out of memory: {} needs {} bytes", describe(), size);
  // Fresh memory costs a fault for each page, which can take longer than computing its contents.
  const int64_t lead = -reinterpret_cast<intptr_t>(data_.get()) & (kHugePage - 1);
  if (size >= lead + kHugePage) madvise(writable_bytes() + lead, size - lead, MADV_HUGEPAGE);
}

Tensor::Tensor(DType dtype, Extents shape, std::string_view bytes,
               const std::shared_ptr<const void>& owner, int device)
    : dtype_(dtype),
      device_(device),
      shape_(std::move(shape)),
      count_(count_of(shape_)),
      data_(owner, bytes.data()) {
  const int64_t size = checked_multiply(count_, size_of(dtype));
  if (size != std::ssize(bytes))
    reject("{} needs {} bytes, found {}", describe(), size, bytes.size());
}

Tensor Tensor::at(const void* address, int device, DType dtype, Extents shape,
                  const std::shared_ptr<const void>& owner) {
  const size_t size = checked_multiply(count_of(shape), size_of(dtype));
  return {dtype, std::move(shape), {static_cast<const char*>(address), size}, owner, device};
}

template <class T>
void Tensor::read(int64_t first, std::span<T> values) const {
  ensure(is_on_host() && first + std::ssize(values) <= count_, "read outside a host tensor");
  with_storage_type(dtype_, [&](auto stored) {
    const char* from = data_.get() + first * sizeof(stored);
    for (size_t i = 0; i < values.size(); ++i) {
      std::memcpy(&stored, from + i * sizeof(stored), sizeof(stored));
      values[i] = convert<T>(stored);
    }
  });
}

template <class T>
void Tensor::write(int64_t first, std::span<const T> values) {
  ensure(is_on_host() && first + std::ssize(values) <= count_, "write outside a host tensor");
  with_storage_type(dtype_, [&]<class Stored>(Stored stored) {
    char* to = writable_bytes() + first * sizeof(stored);
    for (size_t i = 0; i < values.size(); ++i) {
      stored = convert<Stored>(values[i]);
      std::memcpy(to + i * sizeof(stored), &stored, sizeof(stored));
    }
  });
}

template void Tensor::read(int64_t, std::span<double>) const;
template void Tensor::read(int64_t, std::span<int64_t>) const;
template void Tensor::read(int64_t, std::span<uint64_t>) const;
template void Tensor::write(int64_t, std::span<const double>);
template void Tensor::write(int64_t, std::span<const int64_t>);
template void Tensor::write(int64_t, std::span<const uint64_t>);

Tensor Tensor::reshaped(Extents shape) const {
  return {dtype_, std::move(shape), bytes(), data_, device_};
}
Tensor Tensor::reinterpreted(DType dtype) const { return {dtype, shape_, bytes(), data_, device_}; }

Tensor Tensor::cloned() const {
  Tensor copy(dtype_, shape_);
  bytes().copy(copy.writable_bytes(), bytes().size());
  return copy;
}

std::string Tensor::describe() const { return fmt::format("{} {}", dtype_, bracketed(shape_)); }

bool Tensor::operator==(const Tensor& other) const {
  return dtype_ == other.dtype_ && shape_ == other.shape_ &&
         (data_ == other.data_ || bytes() == other.bytes());
}

}  // namespace kiln
