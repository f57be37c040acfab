#pragma once

#include "generate/generator.h"

namespace kiln::generate {

/// One decoding step that can be run again and again, to be timed. The KV cache holds zeros.
class DecodingRehearsal {
 public:
  /// Each row has `context` tokens, of which the step reads the last. Runs it once.
  DecodingRehearsal(const Generator& generator, int64_t rows, int64_t context);

  Session& session() { return runner_.session(); }
  const Executable& executable() const { return *runner_.compiled().executable; }
  void enqueue() { runner_.queue(batch_); }

 private:
  CacheAllowance allowance_;
  Batch batch_;
  StepRunner runner_;
};

}  // namespace kiln::generate
