#pragma once

#include "generate/encoder.h"
#include "generate/engine.h"
#include "generate/exported.h"
#include "program/compile.h"

namespace kiln::generate {

/// An exported decoder, and its encoder if it has one, compiled to generate. Threads may share it.
class Generator {
 public:
  /// `decoder` is what the file `files.decoder` holds, perhaps quantised.
  Generator(Exported files, const Source& decoder, const Request& request);

  const Exported& files() const { return files_; }
  Target target() const { return options_.target; }
  /// Whether the tokenizer adds its special tokens to a prompt. A prompt for the decoder of an
  /// encoder-decoder, such as Whisper, must hold them already.
  bool adds_special_tokens() const { return !encoder_ || encoder_->reads_prompts(); }

  int kernels_compiled() const;
  int64_t peak_bytes() const;
  /// The pages of the KV cache that requests hold.
  int64_t held_pages() const { return engine_->held_pages(); }

 private:
  friend class Generation;
  friend class DecodingRehearsal;

  Exported files_;
  CompileOptions options_;
  BlobStore kernels_;
  std::unique_ptr<Backend> backend_;
  std::unique_ptr<StepCompiler> steps_;
  StepInterface step_;  ///< As it was first compiled. Only the types of the caches change.
  std::optional<Encoder> encoder_;
  std::unique_ptr<Engine> engine_;
};

}  // namespace kiln::generate
