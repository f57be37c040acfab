#include "model/tensor.h"

#include <cstdlib>
#include <cstring>
#include <limits>

#include "support/arithmetic.h"
#include "support/narrow_float.h"
#include "support/text.h"

namespace kiln {
namespace {

/// A byte that is true unless it is zero. Files may hold values that a C++ bool must not.
struct Boolean {
  uint8_t byte;
};

/// An integer in the low bits of a byte.
template <int Bits, bool IsSigned>
struct TinyInteger {
  uint8_t bits = 0;

  TinyInteger() = default;
  explicit TinyInteger(int64_t value) : bits(value & ((1 << Bits) - 1)) {}
  explicit operator int64_t() const {
    const int low = bits % (1 << Bits);
    return IsSigned && low >> (Bits - 1) ? low - (1 << Bits) : low;
  }
};

/// The number that a type without arithmetic converts through.
template <class T>
using Carrier = std::conditional_t<requires(T x) { x.operator int64_t(); }, int64_t, double>;

template <class Visitor>
void with_storage_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::Bool: return visit(Boolean{});
    case DType::I8: return visit(int8_t{});
    case DType::I16: return visit(int16_t{});
    case DType::I32: return visit(int32_t{});
    case DType::I64: return visit(int64_t{});
    case DType::U8: return visit(uint8_t{});
    case DType::U16: return visit(uint16_t{});
    case DType::U32: return visit(uint32_t{});
    case DType::U64: return visit(uint64_t{});
    case DType::I4: return visit(TinyInteger<4, true>{});
    case DType::I2: return visit(TinyInteger<2, true>{});
    case DType::U4: return visit(TinyInteger<4, false>{});
    case DType::U2: return visit(TinyInteger<2, false>{});
    case DType::F16: return visit(Float16{});
    case DType::BF16: return visit(BFloat16{});
    case DType::F32: return visit(float{});
    case DType::F64: return visit(double{});
    case DType::F8E4M3FN: return visit(NarrowFloat<4, 3, Specials::NanOnTop>{});
    case DType::F8E4M3FNUZ: return visit(NarrowFloat<4, 3, Specials::NanForMinus0>{});
    case DType::F8E5M2: return visit(NarrowFloat<5, 2>{});
    case DType::F8E5M2FNUZ: return visit(NarrowFloat<5, 2, Specials::NanForMinus0>{});
    case DType::F8E8M0: return visit(PowerOfTwo{});
    case DType::F4E2M1: return visit(NarrowFloat<2, 1, Specials::None>{});
  }
}

/// Truncates. ONNX leaves NaN and overflow open; every target gives 0 and the nearest bound.
template <class Integer>
Integer truncate(double value) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(value)) return 0;
  if (value <= static_cast<double>(Limits::min())) return Limits::min();
  if (value >= static_cast<double>(Limits::max())) return Limits::max();
  return static_cast<Integer>(value);
}

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<From, Boolean>) {
    return value.byte != 0;
  } else if constexpr (std::is_same_v<To, Boolean>) {
    return {value != 0};
  } else if constexpr (std::is_class_v<From>) {
    return convert<To>(static_cast<Carrier<From>>(value));
  } else if constexpr (std::is_class_v<To>) {
    return To(convert<Carrier<To>>(value));
  } else if constexpr (std::is_floating_point_v<From> && std::is_integral_v<To>) {
    using Widest = std::conditional_t<std::is_same_v<To, uint64_t>, uint64_t, int64_t>;
    return static_cast<To>(truncate<Widest>(value));
  } else {
    return static_cast<To>(value);
  }
}

}  // namespace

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

Tensor::Tensor(DType dtype, Extents shape)
    : dtype_(dtype), shape_(std::move(shape)), count_(count_of(shape_)) {
  const int64_t size = checked_multiply(count_, size_of(dtype));
  data_.reset(static_cast<char*>(std::malloc(std::max<int64_t>(size, 1))), std::free);
  if (!data_) fail("out of memory: {} needs {} bytes", describe(), size);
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
