#include "cli/arguments.h"

#include <CLI/CLI.hpp>

#include "program/option_table.h"
#include "program/source.h"
#include "support/error.h"
#include "support/text.h"
#include "support/version.h"

namespace kiln::cli {
namespace {

using Words = Arguments::Words;

void refuse_migraphx_forms(const Words& words) {
  if (!words.empty() && words[0] == "op") reject("there is no 'op' command; use 'onnx --list'");
  for (const std::string& word : words) {
    if (word.starts_with("--dyn-input-dim") || word.starts_with("--default-dyn-dim")) {
      reject(
          "{} is not needed, as one program runs at every size; choose the size of generated "
          "inputs with --batch, --dim-param or --input-dim",
          word);
    }
  }
}

/// Rewrites `--input-dim @a 1 2 @b 3` as `--input-dim a=1,2 --input-dim b=3`, and `--tokens 1 2` as
/// `--tokens 1,2`.
Words join_size_lists(const Words& words) {
  Words result;
  for (size_t i = 0; i < words.size();) {
    const std::string& flag = words[i++];
    const auto at_name = [&] {
      return i < words.size() && words[i].starts_with('@') &&
             words[i].find('=') == std::string::npos;
    };
    const auto integers = [&] {
      Words found;
      while (i < words.size() && parse_integer(words[i])) found.push_back(words[i++]);
      return join(found, ",");
    };
    if ((flag == "--tokens" || flag == "--stop-tokens") && i < words.size() &&
        parse_integer(words[i])) {
      result.push_back(flag + "=" + integers());
      continue;
    }
    if (!(flag == "--input-dim" || flag == "--dim-param" || flag == "--fix-dim") || !at_name()) {
      result.push_back(flag);
      continue;
    }
    while (at_name()) {
      const std::string& name = words[i++];
      result.insert(result.end(), {flag, name + "=" + integers()});
    }
  }
  return result;
}

/// Whether a word continues a list of inputs' names, which a flag or the model may end.
bool is_input_name(const std::string& word) {
  if (word.starts_with('-') || word.starts_with(kHubScheme) || word.ends_with(".onnx"))
    return false;
  std::error_code ignored;
  return !std::filesystem::exists(word, ignored) || std::filesystem::is_directory(word, ignored);
}

/// Rewrites `--fill1 a b` as `--fill1 a --fill1 b`, and each `@NAME FILE` after `--load-arg` as
/// `--input NAME=FILE`.
Words repeat_listed_flags(const Words& words) {
  Words result;
  for (size_t i = 0; i < words.size();) {
    const std::string& flag = words[i++];
    if (flag == "--load-arg") {
      const auto at_pair = [&] { return i + 1 < words.size() && words[i].starts_with('@'); };
      if (!at_pair()) reject("--load-arg takes @NAME FILE");
      for (; at_pair(); i += 2)
        result.insert(result.end(), {"--input", words[i] + "=" + words[i + 1]});
      continue;
    }
    result.push_back(flag);
    if ((flag != "--fill0" && flag != "--fill1") || i == words.size()) continue;
    result.push_back(words[i++]);
    while (i < words.size() && is_input_name(words[i]))
      result.insert(result.end(), {flag, words[i++]});
  }
  return result;
}

void add_repeatable(CLI::App& command, const std::string& flag, Words& values,
                    const std::string& form, const std::string& help) {
  command.add_option(flag, values, help)->type_name(form)->allow_extra_args(false);
}

void add_word(CLI::App& group, std::string& chosen, const std::string& word, const char* help) {
  group.add_flag_callback("--" + word, [&chosen, word] { chosen = word; }, help);
}

void add_path(CLI::App& command, const std::string& flag, std::string& path, const char* kind,
              const char* help) {
  command.add_option(flag, path, help)->type_name(kind);
}

void add_flag(CLI::App& command, const OptionSpec& option, const OptionFlag& flag,
              Request& request) {
  const std::string name(flag.name);
  const std::string help(flag.help);
  const auto set = [&option, &request](std::string_view value) {
    // MIGraphX marks the name of a dimension with an @.
    if (option.type == OptionSpec::ValueType::Sizes && value.starts_with('@'))
      value.remove_prefix(1);
    request.set(option.name, value);
  };
  if (flag.placeholder.empty()) {
    command.add_flag_callback(name, [set, &flag] { set(flag.value); }, help);
    return;
  }
  CLI::Option* added = command.add_option_function<std::string>(name, set, help);
  added->type_name(std::string(flag.placeholder));
  if (option.is_list()) added->trigger_on_parse();
}

void add_option_flags(CLI::App& command, const OptionSpec& option, Request& request) {
  CLI::App* group = &command;
  if (option.flags.size() > 1) {
    std::string title(option.name);
    title[0] = static_cast<char>(std::toupper(title[0]));
    group = command.add_option_group(title)->require_option(0, 1);
  }
  for (const OptionFlag& flag : option.flags) add_flag(*group, option, flag, request);
}

void add_compile_flags(CLI::App& command, Arguments& a) {
  for (const OptionSpec& option : option_table()) add_option_flags(command, option, a.request);
}

void add_quantising_flags(CLI::App& command, Arguments& a) {
  CLI::App& format = *command.add_option_group("Quantisation")->require_option(0, 1);
  add_word(format, a.quantisation, "int8", "Multiply 8-bit integers");
  add_word(format, a.quantisation, "fp8", "Multiply 8-bit floats");
  add_word(format, a.quantisation, "int4-weights", "Keep the weights of matmuls in 4 bits");
  add_path(command, "--calibration", a.calibration, "DIR",
           "Typical inputs, as .npz files or folders of input_K.pb");
  command.add_option("--ranges", a.ranges, "How the ranges of activations are chosen")
      ->check(CLI::IsMember({"least-error", "percentile", "min-max"}));
}

void add_tensorflow_flags(CLI::App& command, Arguments& a) {
  command
      .add_option("--output-names", a.output_names,
                  "The outputs of a TensorFlow graph; by default its last nodes")
      ->type_name("NAME")
      ->delimiter(',');
  // MIGraphX's users pass these. They change nothing, as each node states its own layout.
  command.add_flag("--nhwc")->group("")->excludes(command.add_flag("--nchw")->group(""));
}

void add_model_flags(CLI::App& command, Arguments& a) {
  command
      .add_option("MODEL", a.model,
                  "An ONNX file, hf://OWNER/NAME, a TensorFlow graph or a saved program")
      ->required();
  add_tensorflow_flags(command, a);
  // MIGraphX's users pass these too, and they change nothing.
  for (const char* flag : {"--disable-fast-math", "--mlir", "--skip-unknown-operators"})
    command.add_flag(flag)->group("");
  command.add_option("-t,--trim", a.trim, "Leave out the last N nodes")
      ->check(CLI::Range(0, INT32_MAX).description(""));
  command.add_flag("--enable-offload-copy", a.includes_copies,
                   "Time the copies to and from the device too");
  add_compile_flags(command, a);
  add_quantising_flags(command, a);
  add_path(command, "--inputs", a.input_folder, "DIR", "A folder of input_K.pb files");
  add_repeatable(command, "--input", a.input_files, "NAME=FILE", "One input, from .npy or .pb");
  command.add_option("--batch", a.batch, "The size of open leading dimensions")
      ->check(CLI::Range(int64_t{0}, INT64_MAX).description(""));
  add_repeatable(command, "--dim-param", a.dim_params, "NAME=N", "The size of a named dimension");
  add_repeatable(command, "--input-dim", a.input_dims, "NAME=N,N...", "The shape of an input");
  add_repeatable(command, "--fill0", a.zeros, "NAME", "Fill an input with zeros");
  add_repeatable(command, "--fill1", a.ones, "NAME", "Fill an input with ones");
}

void add_tolerance(CLI::App& command, const std::string& flag, std::optional<double>& value,
                   const std::string& help) {
  const auto check = [](const std::string& text) {
    return std::strtod(text.c_str(), nullptr) >= 0 ? "" : "a tolerance must be at least zero";
  };
  command.add_option(flag, value, help)->check(check);
}

void add_verify_flags(CLI::App& command, Arguments& a) {
  add_tolerance(command, "--rms-tol", a.rms_tolerance, "The largest relative L2 error");
  command.add_flag("--ref-use-double", a.ref_uses_double, "Let the reference store float64");
  command.add_flag("-b,--bisect", a.bisects, "Find the first kernel that goes wrong");
  command.add_flag("-i,--per-instruction", a.tries_nodes, "Check each node alone");
  command.add_flag("-r,--reduce", a.tries_prefixes, "Check ever shorter prefixes of the nodes");
  add_path(command, "--save-reproducer", a.reproducer, "DIR",
           "Write the smallest part that fails, as a test case");
  command.add_flag("--json", a.json, "Print one JSON object");
}

void add_perf_flags(CLI::App& command, Arguments& a) {
  command.add_flag("-d,--detailed", a.detailed, "List every step, with its shapes and ONNX nodes");
  command.add_flag("--json", a.json, "Print one JSON object");
  command.add_option("--decode", a.decoded_context, "Time a step of generation at this context")
      ->type_name("TOKENS")
      ->check(CLI::Range(1, 1 << 24).description(""));
  add_path(command, "--html", a.page, "FILE", "Write the report as a page, with plots");
  add_path(command, "--trace", a.trace, "FILE", "Write a trace for Perfetto");
  add_path(command, "--dump-kernels", a.kernel_folder, "DIR", "Write the GPU kernels' source");
}

void add_read_flags(CLI::App& command, Arguments& a) {
  CLI::App& format = *command.add_option_group("Format")->require_option(0, 1);
  add_word(format, a.format, "text", "One node to a line; the default");
  add_word(format, a.format, "json", "One JSON object");
  add_word(format, a.format, "graphviz", "For Graphviz's dot");
  add_word(format, a.format, "python", "A script that rebuilds the model");
  command.add_flag("-O,--optimize", a.optimised, "After the optimisations");
  add_path(command, "-o,--output", a.outputs, "FILE", "Write to a file");
}

void add_quantize_flags(CLI::App& command, Arguments& a) {
  command.add_option("MODEL", a.model, "An ONNX file or a frozen TensorFlow graph")->required();
  add_tensorflow_flags(command, a);
  command.add_option("-o,--output", a.outputs, "The ONNX file to write")
      ->type_name("FILE")
      ->required();
  for (const char* name : {"target", "device", "threads", "external_data_folders"})
    add_option_flags(command, option_named(name), a.request);
  add_quantising_flags(command, a);
  command.add_flag_callback(
      "--fp16", [&a] { a.request.set("precision", "fp16"); },
      "Use float16 wherever it is safe and nothing is narrower");
  command.add_option("--min-cosine", a.min_cosine, "Keep each item's cosine with its true output");
  command.add_option("--max-error", a.max_error, "Keep each item's relative L2 error");
  command.add_option("--min-agreement", a.min_agreement, "Keep the top-1 of this share of rows");
}

void add_generate_flags(CLI::App& command, Arguments& a) {
  command.add_option("MODEL", a.model, "An exported folder, or its decoder's file")->required();
  add_compile_flags(command, a);
  add_quantising_flags(command, a);
  // Each takes its word whole, whatever brackets or commas it has.
  const auto add_prompts = [&](const std::string& flag, Words& prompts, const char* form,
                               const char* help) {
    return command
        .add_option_function<std::string>(
            flag, [&prompts](const std::string& word) { prompts.push_back(word); }, help)
        ->type_name(form)
        ->trigger_on_parse();
  };
  add_prompts("--prompt", a.prompts, "TEXT", "Text to continue; several make a batch")
      ->excludes(add_prompts("--tokens", a.tokens, "N,N...", "The same as tokens"));
  command.add_flag("--chat", a.is_chat, "Each prompt is a user's message, for the chat template")
      ->needs("--prompt");
  add_prompts("--stop", a.stop_strings, "TEXT", "End the text before this string; may be repeated");
  add_repeatable(command, "--input", a.input_files, "NAME=FILE",
                 "Another input, such as the encoder's, from .npy or .pb");
  command.add_option("-n,--max-new-tokens", a.max_new_tokens,
                     "By default what --capacity holds, or the folder's length, or 256");
  command.add_option("--capacity", a.capacity,
                     "The most tokens in the KV cache, the prompt among them");
  command.add_option("--temperature", a.temperature,
                     "Sample tokens; by default decoding is greedy");
  command.add_option("--top-k", a.top_k, "Sample among this many of the likeliest tokens");
  command.add_option("--top-p", a.top_p,
                     "Sample among the likeliest tokens that have this total probability");
  command.add_option("--repetition-penalty", a.repetition_penalty,
                     "Penalise the tokens that have already appeared");
  command
      .add_option_function<std::string>(
          "--stop-tokens", [&a](const std::string& list) { a.stop_tokens = list; },
          "Instead of the configuration's; '' for none")
      ->type_name("N,N...");
  add_repeatable(command, "--set", a.settings, "NAME=VALUE",
                 "Override a setting of generation_config.json");
  command.add_option("--logprobs", a.logprobs,
                     "Add each token's log-probability to the JSON, with this many likeliest");
  command.add_flag("--json", a.json, "Print one JSON object, with the times");
  add_path(command, "--outputs", a.outputs, "DIR", "Write each step's logits here, as output_0.pb");
}

/// The Python package's command takes this one itself.
ExitStatus serve(const Arguments&) {
  reject("serve needs the graphkiln command of the Python package: pip install 'graphkiln[serve]'");
}

void add_commands(CLI::App& app, Arguments& a) {
  const auto add = [&](const char* name, ExitStatus (*function)(const Arguments&),
                       const char* help) -> CLI::App& {
    return *app.add_subcommand(name, help)->callback([&a, function] { a.command = function; });
  };
  const auto add_with_model = [&](const char* name, ExitStatus (*function)(const Arguments&),
                                  const char* help) -> CLI::App& {
    CLI::App& command = add(name, function, help);
    add_model_flags(command, a);
    return command;
  };
  CLI::App& run_command = add_with_model("run", run, "Run once, and summarise the outputs");
  add_path(run_command, "--outputs", a.outputs, "DIR", "Write output_K.pb here");
  add_path(run_command, "--save-inputs", a.saved_inputs, "DIR", "Write input_K.pb here");

  CLI::App& perf_command = add_with_model("perf", perf, "Time the model and each of its kernels");
  add_perf_flags(perf_command, a);
  for (CLI::App* command :
       {&perf_command, &add_with_model("time", time, "Print the mean time of a run")}) {
    command->add_option("-n,--iterations", a.iterations, "How many runs to time")
        ->check(CLI::Range(1, 100'000'000).description(""));
  }

  CLI::App& verify_command =
      add_with_model("verify", verify, "Compare the target with the reference");
  add_verify_flags(verify_command, a);
  CLI::App& test_command = add("test", test, "Run folders in the layout of ONNX's backend tests");
  test_command.add_option("DIR", a.folders, "A case, or a folder of cases")->required();
  add_path(test_command, "--outputs", a.outputs, "DIR", "Keep what each data set gave here");
  add_compile_flags(test_command, a);
  for (CLI::App* command : {&verify_command, &test_command}) {
    add_tolerance(*command, "--rtol", a.rtol, "An element's relative tolerance");
    add_tolerance(*command, "--atol", a.atol, "An element's absolute tolerance");
  }

  add_with_model("compile", compile, "Save a compiled program")
      .add_option("-o,--output", a.outputs, "The .kiln file; without one, the graph is printed")
      ->type_name("FILE")
      ->check([](const std::string& path) { return path.empty() ? "the path is empty" : ""; });
  add_quantize_flags(add("quantize", quantize, "Write a model of lower precision"), a);
  add_generate_flags(add("generate", generate, "Continue prompts with a decoder"), a);
  add_read_flags(add_with_model("read", read, "Print the graph"), a);
  add_with_model("params", params, "List the inputs");
  CLI::App& onnx_command = add("onnx", list_onnx, "Show what is supported of ONNX");
  onnx_command.add_flag("-l,--list")->description("List the operators")->required();
  onnx_command.add_flag("-d,--detailed", a.detailed,
                        "Add the first and last opset and the limits, after tabs");
  add("tf", list_tensorflow, "Show what is supported of TensorFlow")
      .add_flag("-l,--list")
      ->description("List the operators")
      ->required();
  add("serve", serve, "Answer requests over HTTP")
      .prefix_command()
      ->fallthrough(false)
      ->set_help_flag();
  add("doctor", doctor, "Show the GPU and the libraries that were found")
      .add_flag("--self-test", a.tests_itself, "Check each family of GPU kernels against ref");
}

}  // namespace

Arguments parse_arguments(const std::vector<std::string>& words) {
  Arguments arguments{.line = "graphkiln " + join(words, " ")};
  CLI::App app("Compiles ONNX models, and runs them at any size.", "graphkiln");
  app.set_version_flag("--version", describe_version());
  app.add_option("--log-level", arguments.log_level, "How much goes to standard error")
      ->check(CLI::IsMember({"error", "warning", "info", "debug"}));
  app.fallthrough()->require_subcommand(0, 1);
  add_commands(app, arguments);

  refuse_migraphx_forms(words);
  const Words joined_words = join_size_lists(repeat_listed_flags(words));
  try {
    app.parse(Words(joined_words.rbegin(), joined_words.rend()));
  } catch (const CLI::Success& request) {
    app.exit(request);
    return {};
  } catch (const CLI::ParseError& error) {
    reject("{}\nSee graphkiln --help.", error.what());
  }
  if (!arguments.command) reject("a command is needed\n{}", app.help());
  return arguments;
}

}  // namespace kiln::cli
