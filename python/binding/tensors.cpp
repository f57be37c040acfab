// Tensors to and from other libraries: by address for NumPy, and by DLPack for the rest.

#include "binding/tensors.h"

#include <dlpack/dlpack.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <cstring>

#include "support/arithmetic.h"
#include "support/error.h"
#include "targets/cuda/runtime/session.h"

namespace kiln::python {
namespace {

using namespace nb::literals;

struct Release {
  PyObject* object;

  void operator()(const void*) const {
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(object);
  }
};

void* as_pointer(uintptr_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

std::optional<DLDataType> dlpack_type(DType dtype) {
  static const std::map<DType, DLDataTypeCode> codes = {{DType::Bool, kDLBool},
                                                        {DType::BF16, kDLBfloat},
                                                        {DType::F8E4M3FN, kDLFloat8_e4m3fn},
                                                        {DType::F8E4M3FNUZ, kDLFloat8_e4m3fnuz},
                                                        {DType::F8E5M2, kDLFloat8_e5m2},
                                                        {DType::F8E5M2FNUZ, kDLFloat8_e5m2fnuz},
                                                        {DType::F8E8M0, kDLFloat8_e8m0fnu}};
  if (bits_of(dtype) < 8) return std::nullopt;  // DLPack packs them.
  const DLDataTypeCode code = codes.contains(dtype) ? codes.at(dtype)
                              : is_float(dtype)     ? kDLFloat
                              : dtype <= DType::I64 ? kDLInt
                                                    : kDLUInt;
  return DLDataType{static_cast<uint8_t>(code), static_cast<uint8_t>(bits_of(dtype)), 1};
}

DType dtype_of(DLDataType type) {
  for (int i = 0; i <= static_cast<int>(DType::F4E2M1); ++i) {
    const auto own = dlpack_type(static_cast<DType>(i));
    if (own && own->code == type.code && own->bits == type.bits && type.lanes == 1)
      return static_cast<DType>(i);
  }
  reject("its element type (DLPack's code {}, of {} bits) is not supported", type.code, type.bits);
}

DLDevice device_of(const Tensor& tensor) {
  return tensor.is_on_host() ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tensor.device()};
}

/// Nothing if the elements are not dense and row-major.
std::optional<Tensor> view_of(const DLTensor& given, nb::object owner) {
  const DLDeviceType place = given.device.device_type;
  if (place != kDLCPU && place != kDLCUDAHost && place != kDLCUDA && place != kDLCUDAManaged)
    reject("its device (DLPack's type {}) is neither the host nor an NVIDIA GPU",
           static_cast<int>(place));
  const Extents shape(given.shape, given.shape + given.ndim), dense = strides_of(shape);
  for (int axis = 0; given.strides && count_of(shape) > 0 && axis < given.ndim; ++axis) {
    if (shape[axis] > 1 && given.strides[axis] != dense[axis]) return std::nullopt;
  }
  return Tensor::at(static_cast<const char*>(given.data) + given.byte_offset,
                    place == kDLCPU || place == kDLCUDAHost ? kHost : given.device.device_id,
                    dtype_of(given.dtype), shape, hold(std::move(owner)));
}

/// The capsule stays unconsumed, so it frees the tensor when the view drops it.
std::optional<Tensor> from_capsule(const nb::capsule& capsule) {
  if (PyCapsule_IsValid(capsule.ptr(), "dltensor"))
    return view_of(static_cast<DLManagedTensor*>(capsule.data("dltensor"))->dl_tensor, capsule);
  const auto* managed = static_cast<DLManagedTensorVersioned*>(capsule.data("dltensor_versioned"));
  if (managed->version.major != DLPACK_MAJOR_VERSION)
    reject("DLPack {} is not supported", managed->version.major);
  return view_of(managed->dl_tensor, capsule);
}

/// What is written to a copy would never reach the array.
bool is_writable(const nb::capsule& capsule) {
  if (!PyCapsule_IsValid(capsule.ptr(), "dltensor_versioned")) return true;
  const auto* managed = static_cast<DLManagedTensorVersioned*>(capsule.data("dltensor_versioned"));
  return (managed->flags & (DLPACK_FLAG_BITMASK_READ_ONLY | DLPACK_FLAG_BITMASK_IS_COPIED)) == 0;
}

/// Null unless the library has a table of functions that this knows.
const DLPackExchangeAPI* exchange_api(nb::handle table) {
  if (!PyCapsule_IsValid(table.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api =
      static_cast<DLPackExchangeAPI*>(PyCapsule_GetPointer(table.ptr(), "dlpack_exchange_api"));
  return api->header.version.major == DLPACK_MAJOR_VERSION && api->dltensor_from_py_object_no_sync
             ? api
             : nullptr;
}

std::optional<Tensor> from_exchange(nb::handle table, nb::object array) {
  DLTensor given{};
  if (exchange_api(table)->dltensor_from_py_object_no_sync(array.ptr(), &given) != 0)
    throw nb::python_error();
  return view_of(given, std::move(array));
}

uintptr_t current_stream(nb::handle table, int device) {
  void* stream = nullptr;
  if (exchange_api(table)->current_work_stream(kDLCUDA, device, &stream) != 0)
    throw nb::python_error();
  return reinterpret_cast<uintptr_t>(stream);
}

template <class Managed>
nb::object to_capsule(const Tensor& tensor) {
  static constexpr bool kIsVersioned = std::is_same_v<Managed, DLManagedTensorVersioned>;
  static constexpr const char* kName = kIsVersioned ? "dltensor_versioned" : "dltensor";
  struct Export {
    Tensor tensor;
    Extents shape = tensor.shape(), strides = strides_of(shape);
    Managed managed{};
  };
  const auto type = dlpack_type(tensor.dtype());
  if (!type) throw nb::buffer_error("DLPack cannot carry elements of fewer than 8 bits");
  auto* held = new Export{tensor};
  held->managed.dl_tensor = {tensor.writable_bytes(),
                             device_of(tensor),
                             tensor.rank(),
                             *type,
                             held->shape.data(),
                             held->strides.data(),
                             0};
  held->managed.manager_ctx = held;
  held->managed.deleter = [](Managed* self) { delete static_cast<Export*>(self->manager_ctx); };
  if constexpr (kIsVersioned) held->managed.version = {DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION};
  // Whoever takes the tensor renames the capsule.
  return nb::steal(PyCapsule_New(&held->managed, kName, [](PyObject* capsule) {
    if (!PyCapsule_IsValid(capsule, kName)) return;
    auto* managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule, kName));
    managed->deleter(managed);
  }));
}

nb::object to_dlpack(const Tensor& tensor, nb::handle /*stream*/,
                     std::optional<std::pair<int, int>> max_version,
                     std::optional<std::pair<int, int>> device, std::optional<bool> copy) {
  const DLDevice own = device_of(tensor);
  if (copy == true || (device && *device != std::pair<int, int>(own.device_type, own.device_id)))
    throw nb::buffer_error("this tensor can only be shared, not copied");
  return max_version && max_version->first >= 1 ? to_capsule<DLManagedTensorVersioned>(tensor)
                                                : to_capsule<DLManagedTensor>(tensor);
}

/// Queues `work` on a stream of the caller's, and waits for all that is on it.
void on_stream(int device, uintptr_t handle, const std::function<void(cuda::Stream&)>& work) {
  const auto gpu = cuda::open_device(device);
  gpu->require_usable(as_pointer(handle));
  const auto stream = gpu->create_stream({});
  stream->acquire(as_pointer(handle));
  work(*stream);
  stream->synchronize();
  stream->release();
}

Tensor allocate(int device, std::string_view dtype_name, const Extents& shape) {
  const DType dtype = dtype_from_name(dtype_name);
  if (device == kHost) return {dtype, shape};
  const auto gpu = cuda::open_device(device);
  // The driver refuses to allocate no bytes.
  const int64_t bytes = std::max<int64_t>(checked_multiply(count_of(shape), size_of(dtype)), 1);
  return cuda::tensor_in(gpu->allocate(bytes), gpu->info(), dtype, shape);
}

/// Within or between the host and a GPU. It is done when it returns.
void copy(const Tensor& to, const Tensor& from) {
  if (to.dtype() != from.dtype() || to.count() != from.count())
    reject("{} cannot be copied into {}", from.describe(), to.describe());
  const int64_t bytes = std::ssize(to.bytes());
  if (bytes == 0) return;
  if (to.is_on_host() && from.is_on_host()) {
    std::memmove(to.writable_bytes(), from.bytes().data(), bytes);
    return;
  }
  const auto address = [](const Tensor& x) {
    return reinterpret_cast<uintptr_t>(x.bytes().data());
  };
  on_stream((to.is_on_host() ? from : to).device(), 0, [&](cuda::Stream& stream) {
    if (to.is_on_host()) {
      stream.download(to.writable_bytes(), address(from), bytes);
    } else if (from.is_on_host()) {
      stream.upload(address(to), from.bytes());
    } else {
      stream.copy(address(to), address(from), bytes);
    }
  });
}

Tensor copy_to_host(const Tensor& tensor) {
  Tensor result(tensor.dtype(), tensor.shape());
  copy(result, tensor);
  return result;
}

}  // namespace

std::shared_ptr<const void> hold(nb::object object) {
  PyObject* held = object.release().ptr();
  return {held, Release{held}};
}

nb::object to_python(const Tensor& tensor) {
  const auto* release = std::get_deleter<Release>(tensor.owner());
  return release ? nb::borrow(release->object) : nb::cast(tensor);
}

DType dtype_from_name(std::string_view name) {
  const auto dtype = dtype_named(name);
  if (!dtype) reject("the element type {} is not supported", name);
  return *dtype;
}

void bind_tensors(nb::module_& module) {
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Tensor>(module, "Tensor", "An array that other libraries can take through DLPack.")
      .def_prop_ro("dtype", [](const Tensor& x) { return name_of(x.dtype()); })
      .def_prop_ro("shape", [](const Tensor& x) { return nb::tuple(nb::cast(x.shape())); })
      .def_prop_ro("device", &Tensor::device)
      .def_prop_ro("address",
                   [](const Tensor& x) { return reinterpret_cast<uintptr_t>(x.bytes().data()); })
      .def("__dlpack__", to_dlpack, nb::kw_only(), "stream"_a = nb::none(),
           "max_version"_a = nb::none(), "dl_device"_a = nb::none(), "copy"_a = nb::none())
      .def("__dlpack_device__",
           [](const Tensor& x) {
             return std::pair<int, int>(device_of(x).device_type, device_of(x).device_id);
           })
      .def("__repr__", [](const Tensor& x) {
        return nb::str(fmt::format("<tensor {} on device {}>", x.describe(), x.device()).c_str());
      });
  module.def("view", [](uintptr_t address, int device, std::string_view dtype, const Extents& shape,
                        nb::object owner) {
    return Tensor::at(as_pointer(address), device, dtype_from_name(dtype), shape,
                      hold(std::move(owner)));
  });
  module.def("from_capsule", from_capsule);
  module.def("is_writable", is_writable);
  module.def(
      "knows_exchange", [](nb::handle table) { return exchange_api(table) != nullptr; },
      "table"_a.none());
  module.def("from_exchange", from_exchange);
  module.def("current_stream", current_stream);
  module.def("allocate", allocate, without_gil);
  module.def("copy", copy, without_gil);
  module.def("copy_to_host", copy_to_host, without_gil);
  module.def(
      "synchronize",
      [](int device, uintptr_t stream) { on_stream(device, stream, [](cuda::Stream&) {}); },
      without_gil);
}

}  // namespace kiln::python
