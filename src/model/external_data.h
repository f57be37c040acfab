#pragma once

#include <functional>
#include <set>

#include "support/files.h"

namespace kiln::onnx {

/// Opens a file of external data, by its location.
using WeightSource = std::function<Bytes(const std::string& location)>;

/// Finds locations from the folder of `model`. A model must not be able to read just any file as
/// its weights. So once links are followed, the file must lie in that folder, in the folder to
/// which `model` itself is a link, among the blobs of a Hugging Face cache that holds `model`, or
/// in one of `further_folders`.
WeightSource files_beside(const Path& model, const std::vector<Path>& further_folders = {});

/// The locations that a ModelProto names, up to any point at which it is malformed.
std::set<std::string> external_data_locations(std::string_view proto);

}  // namespace kiln::onnx
