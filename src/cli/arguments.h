#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "program/request.h"

namespace kiln::cli {

enum ExitStatus : uint8_t { kSuccess, kComparisonFailed, kBadInput, kSystemFailed };

/// A parsed command line.
struct Arguments {
  using Words = std::vector<std::string>;

  ExitStatus (*command)(const Arguments&) = nullptr;
  std::string line, log_level = "info";

  std::string model, outputs, saved_inputs;
  std::string model_name;  ///< As it was given. For a name on the hub, `model` is then its file.
  Words folders, output_names;

  Request request;  ///< From the flags of program/option_table.h.
  std::string quantisation, calibration, ranges = "least-error";
  std::optional<double> min_cosine, max_error, min_agreement;

  std::string input_folder;
  Words input_files, dim_params, input_dims, zeros, ones;
  std::optional<int64_t> batch;

  std::optional<int> iterations;
  bool detailed = false, json = false, includes_copies = false, optimised = false;
  std::string page, trace, kernel_folder;

  std::optional<int64_t> decoded_context;

  Words prompts, tokens, settings, stop_strings;
  bool is_chat = false;
  std::optional<std::string> stop_tokens;
  std::optional<int64_t> max_new_tokens, capacity, top_k, logprobs;
  std::optional<double> temperature, top_p, repetition_penalty;

  std::string format = "text";
  int trim = 0;

  std::optional<double> rtol, atol, rms_tolerance;
  bool ref_uses_double = false, bisects = false, tries_nodes = false, tries_prefixes = false;
  std::string reproducer;

  bool tests_itself = false;
};

/// Throws InputError on bad usage. After --help or --version, there is no command.
Arguments parse_arguments(const std::vector<std::string>& words);

/// Downloads a model from the hub, and returns its file. With `generates`, it is to be a decoder.
using FetchModel = std::function<std::string(const std::string& name, bool generates)>;

/// The whole driver: parses, runs, and turns errors into messages.
ExitStatus run_driver(const std::vector<std::string>& words, const FetchModel& fetch = {});

// Each command has a file of its own.
ExitStatus run(const Arguments& arguments);
ExitStatus perf(const Arguments& arguments);
ExitStatus time(const Arguments& arguments);
ExitStatus verify(const Arguments& arguments);
ExitStatus test(const Arguments& arguments);
ExitStatus compile(const Arguments& arguments);
ExitStatus quantize(const Arguments& arguments);
ExitStatus generate(const Arguments& arguments);
ExitStatus read(const Arguments& arguments);
ExitStatus params(const Arguments& arguments);
ExitStatus list_onnx(const Arguments& arguments);
ExitStatus list_tensorflow(const Arguments& arguments);
ExitStatus doctor(const Arguments& arguments);

}  // namespace kiln::cli
