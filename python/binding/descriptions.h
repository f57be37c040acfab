#pragma once

#include "binding/calls.h"
#include "model/metadata.h"

namespace kiln::python {

/// (name, type or None, shape or None, whether it is a sequence)
inline nb::list describe_values(const std::vector<onnx::ValueInfo>& values) {
  nb::list all;
  for (const onnx::ValueInfo& value : values) {
    nb::list shape;
    for (const onnx::Axis& axis : value.shape.value_or(std::vector<onnx::Axis>()))
      shape.append(axis.size            ? nb::cast(*axis.size)
                   : axis.label.empty() ? nb::none()
                                        : to_text(axis.label));
    all.append(nb::make_tuple(
        to_text(value.name),
        value.kind == onnx::ValueInfo::Unknown ? nb::none() : to_text(name_of(value.dtype)),
        value.shape ? nb::object(nb::tuple(shape)) : nb::none(),
        value.kind == onnx::ValueInfo::Sequence));
  }
  return all;
}

/// The fields of graphkiln.Metadata, by name.
inline nb::dict describe_metadata(const onnx::Metadata& metadata) {
  nb::dict properties;
  for (const auto& [name, value] : metadata.properties) properties[to_text(name)] = to_text(value);
  nb::dict all;
  all["producer_name"] = to_text(metadata.producer_name);
  all["producer_version"] = to_text(metadata.producer_version);
  all["domain"] = to_text(metadata.domain);
  all["model_version"] = metadata.model_version;
  all["description"] = to_text(metadata.description);
  all["graph_name"] = to_text(metadata.graph_name);
  all["graph_description"] = to_text(metadata.graph_description);
  all["properties"] = properties;
  return all;
}

}  // namespace kiln::python
