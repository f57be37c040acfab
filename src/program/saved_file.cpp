#include "program/saved_file.h"

#include <nlohmann/json.hpp>

#include "model/container.h"
#include "model/format_diagnostics.h"
#include "model/onnx_reader.h"
#include "program/custom_operators.h"
#include "program/option_table.h"
#include "support/error.h"
#include "support/log.h"
#include "support/text.h"

namespace kiln {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kWeightsPrefix = "weights/";
constexpr std::string_view kKernelPrefix = "kernels/";

const Bytes& section(const Sections& sections, const std::string& name) {
  const auto found = sections.find(name);
  if (found == sections.end()) reject("the file has no section '{}'", name);
  return found->second;
}

/// The library would cast a float of any size to an integer.
void require_whole_numbers(const Json& sizes) {
  for (const Json& size : sizes) {
    if (!size.is_number_integer()) reject("its options cannot be read: a size is no whole number");
  }
}

Json option_as_json(const OptionSpec& option, const CompileOptions& options) {
  using enum OptionSpec::ValueType;
  std::vector<std::string> settings = option.print(options);
  if (option.type == Switch) return settings.at(0) == "true";
  if (option.type == Scalar) return settings.empty() ? Json() : Json(settings[0]);
  if (option.type == List) return settings;
  Json sizes = Json::object();
  for (const std::string& setting : settings) {
    const size_t equals = setting.rfind('=');
    sizes[setting.substr(0, equals)] = parse_integer(setting.substr(equals + 1)).value();
  }
  return sizes;
}

/// The inverse of option_as_json().
std::vector<std::string> settings_in(const Json& value, const OptionSpec& option) {
  using enum OptionSpec::ValueType;
  if (option.type == Switch) return {value.get<bool>() ? "true" : "false"};
  if (option.type == Scalar) return {value.get<std::string>()};
  if (option.type == List) return value.get<std::vector<std::string>>();
  require_whole_numbers(value);
  std::vector<std::string> settings;
  for (const auto& [label, size] : value.get<std::map<std::string, int64_t>>())
    settings.push_back(fmt::format("{}={}", label, size));
  return settings;
}

/// An option that the file lacks is newer than the file, and keeps its default.
Request saved_request(const Json& json) {
  Request request;
  for (const OptionSpec& option : option_table()) {
    const Json value = json.value(std::string(option.saved_key), Json());
    if (!option.is_saved() || value.is_null()) continue;
    for (const std::string& setting : settings_in(value, option)) {
      try {
        request.set(option.name, setting);
      } catch (const InputError& error) {
        if (option.persistence != OptionSpec::Persistence::Hint) throw;
        log(LogLevel::Debug, "a saved option is dropped: {}", error.what());
      }
    }
  }
  return request;
}

void read_options(std::string_view text, Source& source) {
  try {
    const Json json = Json::parse(text);
    source.saved = saved_request(json);
    for (const Json& axes : json.at("input_ranges")) {
      for (const Json& range : axes) require_whole_numbers(range);
    }
    json.at("input_ranges").get_to(source.input_ranges);
    json.at("custom_operators").get_to(source.custom_operators);
    source.wide_nodes = json.value("wide_nodes", NodeNames());
    source.offload_copy = json.value("offload_copy", true);
  } catch (const Json::exception& error) {
    reject("its options cannot be read: {}", error.what());
  }
}

std::string options_text(const Source& source, const CompileOptions& options,
                         std::optional<Target> target) {
  Json json = {{"input_ranges", source.input_ranges},
               {"wide_nodes", source.wide_nodes},
               {"custom_operators", custom_operators_of(*source.model)}};
  for (const OptionSpec& option : option_table()) {
    if (option.is_saved()) json[std::string(option.saved_key)] = option_as_json(option, options);
  }
  if (!source.offload_copy) json["offload_copy"] = false;
  json["target"] = target ? Json(name_of(*target)) : Json();
  return json.dump(1);
}

}  // namespace

Source parse_saved(const Bytes& file, const Path& path, bool trusts_kernels) {
  Source source;
  const Sections sections = within(path.string(), [&] {
    refuse_failed_download(file.view);
    Sections all = read_container(file);
    read_options(section(all, "options").view, source);
    section(all, "model");
    return all;
  });
  const auto weights = [&](const std::string& location) {
    return section(sections, std::string(kWeightsPrefix) + location);
  };
  onnx::Model model = onnx::parse_model(sections.at("model"), weights, path);
  if (!trusts_kernels) model.originals = {file};
  source.model =
      within(path.string(), [&] { return with_open_axes(std::move(model), source.input_ranges); });
  for (const auto& [name, bytes] : sections) {
    // A copy, since code from a file that is rewritten later must never be loaded.
    if (trusts_kernels && name.starts_with(kKernelPrefix))
      source.kernels[name.substr(kKernelPrefix.size())] = Bytes::of(std::string(bytes.view));
  }
  return source;
}

void write_saved(const Source& source, const CompileOptions& options, std::optional<Target> target,
                 const Path& path) {
  const onnx::Model& model = *source.model;
  const FileGuard guard;
  for (const Bytes& file : model.originals) protect_mapped_file(file);
  catch_truncation();
  Sections sections = {{"options", Bytes::of(options_text(source, options, target))},
                       {"model", model.proto}};
  for (const auto& [location, bytes] : model.weight_files)
    sections[std::string(kWeightsPrefix) + location] = bytes;
  for (const auto& [name, image] : source.kernels)
    sections[std::string(kKernelPrefix) + name] = image;
  write_container(path, sections);
}

void save(const Program& program, const Path& path, bool offload_copy) {
  const Source source{.model = program.shared_model(),
                      .wide_nodes = program.wide_nodes(),
                      .kernels = program.kernels().all(),
                      .input_ranges = program.input_ranges(),
                      .offload_copy = offload_copy};
  write_saved(source, program.options(), program.options().target, path);
}

}  // namespace kiln
