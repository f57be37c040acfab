#include "binding/generation.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/unique_ptr.h>
#include <nanobind/stl/vector.h>

#include "binding/calls.h"
#include "binding/tensors.h"
#include "cli/tokenizer.h"
#include "generate/engine.h"
#include "generate/generation.h"
#include "support/algorithm.h"
#include "support/error.h"

namespace kiln::python {

using generate::Exported, generate::Generation, generate::Generator, generate::Settings,
    generate::Token;

namespace {

std::shared_ptr<Generator> compile_generator(const Path& path, const Request& request,
                                             nb::handle meter) {
  return interruptibly(
      [&] {
        const Exported files(path);
        return std::make_shared<Generator>(files, read_source(files.decoder, request.options()),
                                           request);
      },
      meter);
}

/// The library raises Python's errors, which the driver would take for failures of the system.
template <class Call>
auto blaming(const Path& path, const Call& call) {
  try {
    return call();
  } catch (const nb::python_error& error) {
    const nb::gil_scoped_acquire gil;
    reject("{}: {}", path.string(), nb::str(error.value()).c_str());
  }
}

void set_tokenizer(const std::function<Extents(Path, nb::object, bool)>& encode,
                   const std::function<Extents(Path, nb::object)>& encode_chat,
                   const std::function<std::optional<cli::Tokenizer::Detokenizer>(
                       Path, Extents, std::vector<std::string>)>& detokenizer) {
  cli::tokenizer() = {
      [encode](const Path& path, const std::string& text, bool adds_special_tokens) {
        const nb::gil_scoped_acquire gil;
        return blaming(path, [&] { return encode(path, to_text(text), adds_special_tokens); });
      },
      [encode_chat](const Path& path, const std::string& text) {
        const nb::gil_scoped_acquire gil;
        return blaming(path, [&] { return encode_chat(path, to_text(text)); });
      },
      [detokenizer](const Path& path, const Extents& prompt,
                    const std::vector<std::string>& stops) {
        return blaming(path, [&] { return detokenizer(path, prompt, stops); }).value_or(nullptr);
      }};
}

}  // namespace

void bind_generation(nb::module_& module) {
  using namespace nb::literals;
  // The C library's own handler would come after those of the CUDA libraries that a step has
  // loaded.
  Py_AtExit(generate::Engine::stop_all);
  nb::class_<Settings>(module, "Settings")
      .def(nb::init())
      .def_rw("max_new_tokens", &Settings::max_new_tokens, "count"_a.none())
      .def_rw("capacity", &Settings::capacity, "count"_a.none())
      .def_rw("temperature", &Settings::temperature, "value"_a.none())
      .def_rw("top_p", &Settings::top_p, "value"_a.none())
      .def_rw("top_k", &Settings::top_k, "count"_a.none())
      .def_rw("repetition_penalty", &Settings::repetition_penalty, "value"_a.none())
      .def_rw("seed", &Settings::seed, "seed"_a.none())
      .def_rw("overrides", &Settings::overrides)
      .def_rw("stop_tokens", &Settings::stop_tokens, "tokens"_a.none())
      .def_rw("logprobs", &Settings::logprobs, "count"_a.none())
      .def_rw("finds_stop_strings", &Settings::finds_stop_strings);

  nb::class_<Generation>(module, "Generation")
      .def_prop_ro("prompts", &Generation::prompts)
      .def_prop_ro("prompt_tokens", &Generation::prompt_tokens)
      .def_prop_ro("reused_tokens", &Generation::reused_tokens)
      .def_prop_ro("stop_strings", &Generation::stop_strings)
      .def_prop_ro("warnings", &Generation::warnings)
      .def_prop_ro("has_ended", &Generation::has_ended)
      .def("descriptor", &Generation::descriptor)
      .def("cancel", &Generation::cancel)
      .def("drop_row", &Generation::drop_row)
      .def("next", [](Generation& x, bool waits) {
        return mapped(interruptibly([&] { return x.next(waits); }), [](const Token& token) {
          return std::tuple(token.row, token.id, name_of(token.ending), token.has_text(),
                            token.logprob, token.likeliest, token.segment);
        });
      });

  nb::class_<Generator>(module, "Generator")
      .def_static("compile", compile_generator, "path"_a, "request"_a, "meter"_a.none())
      .def_prop_ro("target", [](const Generator& x) { return name_of(x.target()); })
      .def_prop_ro("adds_special_tokens", &Generator::adds_special_tokens)
      .def_prop_ro("held_pages", &Generator::held_pages)
      .def_prop_ro("peak_bytes", &Generator::peak_bytes)
      .def_prop_ro("tokenizer",
                   [](const Generator& x) {
                     return x.files().tokenizer.empty() ? std::nullopt
                                                        : std::optional(x.files().tokenizer);
                   })
      .def("start", [](const std::shared_ptr<Generator>& x, const std::vector<Extents>& prompts,
                       const NamedTensors& inputs, const Settings& settings) {
        return interruptibly(
            [&] { return std::make_unique<Generation>(x, prompts, inputs, settings); });
      });

  module.def("set_tokenizer", set_tokenizer);
}

}  // namespace kiln::python
