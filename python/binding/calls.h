#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "support/progress.h"
#include "support/stopwatch.h"

namespace kiln::python {

namespace nb = nanobind;

/// Names and messages come from files, which need not hold UTF-8.
inline nb::object to_text(std::string_view bytes) {
  return nb::steal(PyUnicode_DecodeUTF8(bytes.data(), std::ssize(bytes), "replace"));
}

/// Calls `body` without the GIL. Now and then, it lets Ctrl-C end it, and calls `meter` if given.
template <class Body>
auto interruptibly(const Body& body, nb::handle meter = {}) {
  constexpr double kInterval = 0.05;
  Stopwatch since_last;
  const ProgressListener listener([&](std::string_view stage, int64_t done, int64_t total) {
    if (since_last.seconds() < kInterval) return;
    const nb::gil_scoped_acquire gil;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    if (meter && !meter.is_none()) meter(stage, done, total);
    since_last = {};
  });
  const nb::gil_scoped_release released;
  return body();
}

}  // namespace kiln::python
